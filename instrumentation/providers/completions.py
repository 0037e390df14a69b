"""OpenAI's legacy Completions. Its replies are a chat's in all that bears on the bill."""

from typing import Any

from instrumentation.providers.bills import count
from instrumentation.providers.caps import Cap
from instrumentation.providers.chat import Chat
from instrumentation.providers.documents import Json
from instrumentation.providers.inputs import Layout
from instrumentation.providers.survey import Survey

_OPENAI_DEFAULT_CAP = 16


class Completions(Chat):
    layout = Layout("prompt", texts=("suffix",))
    reusable = False

    @classmethod
    def recognises(cls, document: Json) -> bool:
        return type(document.get("model")) is str and "prompt" in document

    def inspect(self, document: Json) -> None:
        at_openai = self.endpoint.at_openai
        stated = {"max_tokens": _OPENAI_DEFAULT_CAP, **document} if at_openai else document
        self.cap = Cap(stated, ("max_tokens",), least=0 if at_openai else 1)
        self.read_shared_settings(document)
        prompt = document.get("prompt")
        prompts = len(prompt) if type(prompt) is list and prompt and type(prompt[0]) is not int else 1
        self.request.choices = prompts * max(count(document.get("n")), count(document.get("best_of")), 1)

    def survey(self, items: list[Any], found: Survey) -> None:
        """A prompt is text or token ids."""
