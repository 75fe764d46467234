"""`auto`: a small network scores candidates from every source, and drafts as many as pay off.

One position goes through evidence.py, features.py and network.py. planner.py grows a draft from
such positions, and trains the network on each real token.

Where even a 50% guess cannot pay, one miss costs several steps. There `auto` risks only the time
that it has saved, unless a draft is as likely as not to break even. If steps are short too,
backoff.py skips drafting until a cheap check finds a repeat. with_model.py asks a draft model or a
head about the nodes after which the n-grams are likely to miss, while that is worth its time.

Two things are left out because replays showed that they do not pay: ranking earlier places by the
model's hidden states, which adds little to its logits, and dropping unlikely nodes in mid-pass.
"""
