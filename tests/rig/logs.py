"""Sample logs and other engines' settings, and ways to write them."""

import csv
import io
import json

ANSWER = 'We open at nine, and shut at five; "late" on Fridays.\nCafé closed.'
REQUESTS = [
    {"id": "1", "prompt": f"Notice:\n{ANSWER}\nWhen do you open?", "completion": ANSWER},
    {"id": "2", "prompt": "When\tdo you shut?", "completion": f" {ANSWER}"},
    {"id": "3", "prompt": "As JSON?", "completion": '{"opens": 9, "shuts": 5}'},
]
PARAMETERS = {"type": "object", "properties": {"shop": {"type": "string"}}}
FUNCTION = {"name": "hours", "description": "A shop's hours.", "parameters": PARAMETERS}
SYSTEM, QUESTION, RESULT, THOUGHT = "Be brief.", "When is north open?", "nine to five", "So:"
FINAL = "North is open nine to five."
CALL = {"name": "hours", "arguments": '{"shop":"north"}'}
OPENAI = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "call00001", "function": CALL}]},
    {"role": "tool", "tool_call_id": "call00001", "content": RESULT},
    {"role": "assistant", "content": FINAL, "reasoning_content": THOUGHT},
]
TOOLS = [{"type": "function", "function": FUNCTION}]
ANTHROPIC = {
    "system": [{"type": "text", "text": SYSTEM}],
    "tools": [{"name": "hours", "description": "A shop's hours.", "input_schema": PARAMETERS}],
    "messages": [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "call00001", "name": "hours", "input": {"shop": "north"}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call00001", "content": [{"type": "text", "text": RESULT}]}]},
    ],
}  # fmt: skip

ANTHROPIC_ANSWER = {"role": "assistant", "content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": FINAL}]}  # fmt: skip
RESPONSE = {"choices": [{"message": OPENAI[-1]}]}
CHATS = {
    "openai": {"tools": TOOLS, "messages": OPENAI},
    "developer": {"tools": TOOLS, "messages": [{"role": "developer", "content": SYSTEM}, *OPENAI[1:]]},
    "a response beside it": {"tools": TOOLS, "messages": OPENAI[:-1], "response": RESPONSE},
    "a response twice": {"tools": TOOLS, "messages": OPENAI, "response": RESPONSE},
    "a pair": {"request": {"body": {"tools": TOOLS, "messages": OPENAI[:-1]}}, "response": {"status_code": 200, "body": RESPONSE}},
    "a pair as text": {"request": json.dumps({"tools": TOOLS, "messages": OPENAI[:-1]}), "response": json.dumps(RESPONSE)},
    "anthropic": ANTHROPIC | {"messages": [*ANTHROPIC["messages"], ANTHROPIC_ANSWER]},
    "anthropic's batch": {"params": ANTHROPIC, "result": {"type": "succeeded", "message": ANTHROPIC_ANSWER}},
    "sharegpt": {
        "system": SYSTEM,
        "tools": json.dumps([FUNCTION]),
        "conversations": [
            {"from": "human", "value": QUESTION},
            {"from": "function_call", "value": '{"name": "hours", "arguments": {"shop": "north"}}'},
            {"from": "observation", "value": RESULT},
            {"from": "gpt", "value": FINAL, "reasoning": THOUGHT},
        ],
    },
    "responses": {
        "instructions": SYSTEM,
        "tools": [{"type": "function", **FUNCTION}],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
            {"type": "function_call", "call_id": "call00001", **CALL},
            {"type": "function_call_output", "call_id": "call00001", "output": RESULT},
        ],
        "output": [
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": FINAL}]},
        ],
    },
    "gemini": {
        "systemInstruction": {"parts": [{"text": SYSTEM}]},
        "tools": [{"functionDeclarations": [FUNCTION]}],
        "contents": [
            {"role": "user", "parts": [{"text": QUESTION}]},
            {"role": "model", "parts": [{"functionCall": {"name": "hours", "args": {"shop": "north"}}}]},
            {"role": "user", "parts": [{"functionResponse": {"name": "hours", "response": RESULT}}]},
        ],
        "response": {"candidates": [{"content": {"role": "model", "parts": [{"text": THOUGHT, "thought": True}, {"text": FINAL}]}}]},
    },
}  # fmt: skip


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(records=REQUESTS, names=None, **dialect):
    writer = csv.writer(file := io.StringIO(), **dialect)
    writer.writerows([names or list(records[0]), *(record.values() for record in records)])
    return file.getvalue()


BASETEN = """\
model_name: my-model
resources: {accelerator: H100}
trt_llm:
  build:
    base_model: decoder
    speculator:
      speculative_decoding_mode: LOOKAHEAD_DECODING
      lookahead_windows_size: 3  # W
      lookahead_ngram_size: 8
      lookahead_verification_set_size: 3
"""

EDGE = '{"draftingTopK": 4, "draftingStep": 4, "verifySize": 16}'
NGRAM = """'{"method":"ngram","num_speculative_tokens":3}'"""
