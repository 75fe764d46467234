"""What the command line puts around a prompt."""

from dataclasses import dataclass

from lookup_cli.engine.request import Prompt


@dataclass(frozen=True)
class Framing:
    chat: bool = False
    system: str | None = None
    instruction: bytes | None = None

    @property
    def is_raw(self) -> bool:
        return not self.chat and self.system is None

    def around(self, prompt: Prompt, *, has_tools: bool) -> Prompt:
        """Return the prompt with the instruction, and as a chat unless it is to stay raw."""
        if not isinstance(prompt, bytes | list):
            return prompt
        if isinstance(prompt, bytes):
            if self.is_raw and not has_tools:
                return self._instructed(prompt)
            prompt = [{"role": "user", "content": prompt.decode(errors="replace")}]
        *earlier, last = prompt
        if self.instruction is not None:
            said = self._instructed(last["content"].encode(errors="replace"))
            last = {**last, "content": said.decode(errors="replace")}
        if self.system is not None and prompt[0]["role"] not in ("system", "developer"):
            earlier.insert(0, {"role": "system", "content": self.system})
        return [*earlier, last]

    def _instructed(self, text: bytes) -> bytes:
        return text if self.instruction is None else self.instruction + b"\n\n" + text
