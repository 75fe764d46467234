"""Fields that OpenAI, Anthropic, llama-server or vLLM define, and that lookup does not act on."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from lookup_cli.protocol.errors import ApiError
from lookup_cli.protocol.limits import MAX_LISTED

# These leave the answer as it is, or only tune a sampler that is off. They are listed as ignored.
_HARMLESS = frozenset(
    """user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention
    id_slot timings_per_token request_id n_keep mirostat_tau mirostat_eta dynatemp_exponent
    xtc_threshold dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers
    adaptive_decay client_metadata prompt_cache_options stream_options cache_control
    context_management inference_geo speed diagnostics n_cache_reuse model access_programs
    background_options image storage_routing betas billing_policy fallbacks fallback_credit_token
    server_timeout_minutes user_profile_id workspace_id keep_alive""".split()  # noqa: SIM905
)
# These change it, unless they are empty, zero or false,
_OFF_WHEN_EMPTY = """
    audio functions function_call web_search_options reasoning thinking messages prompt tools
    tool_choice top_logprobs suffix echo chat_template chat_template_kwargs reasoning_effort
    mirostat dynatemp_range xtc_probability dry_multiplier top_a samplers min_keep n_probs n_indent
    lora grammar_lazy grammar_triggers t_max_predict_ms post_sampling_probs image_data
    use_beam_search min_tokens stop_token_ids include_stop_str_in_output bad_words allowed_token_ids
    prompt_logprobs truncate_prompt_tokens continue_final_message documents logits_processors
    guided_json guided_regex guided_choice guided_grammar structured_outputs prompt_embeds
    max_tool_calls mcp_servers container stop logit_bias grammar response_format
    compaction moderation think enable_thinking json_schema prediction stop_sequences system
"""
# or have one of these values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(_OFF_WHEN_EMPTY.split(), (0, "", [], {})),
    **dict.fromkeys(("typical_p", "typ_p", "tfs_z", "length_penalty", "best_of"), (1,)),
    **dict.fromkeys(("top_n_sigma", "adaptive_target"), (-1, 0)),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens", "include_reasoning"), (True,)),
    "thread": ({"type": "create"},),
    "resumption": ({"type": "disabled"}, {"type": "enabled"}),
    "n": (1,),
    "logprobs": (False,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "reasoning_format": ("auto", "deepseek", "none"),
}
_UNKEPT = ("thread", "resumption")  # They ask for state that no later request can use.


def ignored_fields(fields: Mapping[str, Any], known: Collection[str]) -> list[str]:
    """Return the fields that are ignored. Refuse misspellings, and what would change the answer."""
    harmless: list[str] = []
    unknown: list[str] = []
    for name in (name for name in fields if name not in known):
        if name in _HARMLESS:
            harmless += [] if fields[name] is False else [name]
        elif name in _NEUTRAL:
            if fields[name] not in _NEUTRAL[name]:
                raise ApiError("is not supported here", param=name, code="unsupported_parameter")
            harmless += [name] if name in _UNKEPT else []
        elif close := difflib.get_close_matches(name[:64].lower(), known, 1, 0.85):
            raise ApiError(f"is no field; did you mean {close[0]}?", param=name[:64])
        elif len(unknown) == MAX_LISTED:
            raise ApiError(f"the body has over {MAX_LISTED} unknown fields")
        else:
            unknown.append(name[:64])
    return harmless + unknown
