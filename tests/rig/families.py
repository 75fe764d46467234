"""Real chat templates by family, and an answer that strains each syntax."""

from lookup_cli.chat.parsing.splitting import Splitter

FAMILIES = {
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "Hermes",
    "Qwen-Qwen3-0.6B": "Hermes",
    "Qwen3.5-4B": "Qwen's XML",
    "Qwen3-Coder": "Qwen's XML",
    "GLM-4.6": "GLM",
    "GLM-4.7-Flash": "GLM",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama 3",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral",
    "google-gemma-4-31B-it": "Gemma",
    "openai-gpt-oss-120b": "gpt-oss",
    "llm-jp-llm-jp-4.1-8b-thinking": "gpt-oss",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "DeepSeek",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek",
    "deepseek-ai-DeepSeek-V3.2": "DeepSeek",
    "deepseek-ai-DeepSeek-V4": "DeepSeek",
    "LFM2.5-8B-A1B": "LFM2",
    "LFM2.5-VL": "LFM2",
    "MiniMax-M2": "MiniMax",
}


def record(required=None, **properties):
    needed = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": needed}


def described(kind, **more):
    return {"type": kind, "description": "Some text.", **more}


PLACE = record(city=described("string"), floors=described("array", items={"type": "integer"}))
PARAMETERS = {
    "note": record(
        ["text"],
        text=described("string"),
        place=described("object", **{k: v for k, v in PLACE.items() if k != "type"}),
        urgent=described("boolean"),
        code=described("string"),
    ),
    "count.up": record(start=described("integer"), unit=described("string", enum=["m", "里"])),
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Does it.", "parameters": schema},
    }
    for name, schema in PARAMETERS.items()
]
CALLS = [
    (
        "note",
        {
            "text": 'He said "hi" <b>now</b>.\n  Zweite Zeile: 你好 😀',
            "place": {"city": "Tromsø", "floors": [1, -20]},
            "urgent": True,
            "code": "007",
        },
    ),
    ("count.up", {"start": 12, "unit": "里"}),
]


def pieces_of(form, texts):
    splitter, joined = Splitter(form), {}
    pieces = [piece for text in texts for piece in splitter.push(text)] + splitter.finish()
    for kind, text in pieces:
        joined[kind] = joined.get(kind, "") + text
    return joined


# These templates are not for chatting.
NOT_FOR_CHAT = {
    "MiniMaxAI-MiniMax-Music3-tts",
    "Zyphra-ZONOS3-Mini-tts",
    "hexgrad-Kokoro-82M-tts",
    "n4ze3m-tiny-voca-tts",
    "google-translategemma-4b-it",
}
