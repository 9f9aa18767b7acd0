"""An Ollama Modelfile. Ollama runs Go's templates, and passes over a Jinja one that it does not know."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from weightsmith.core.notes import note
from weightsmith.formats.gguf.header import Header

_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING |= {"penalty_repeat": "repeat_penalty"}
_SAID, _DATE = "⟦{}⟧", "⟦date⟧"  # stand for a message's content, and for today
_MARKER = re.compile(r"<[^\s<>\"]+>|\[[^\s\[\]\"]+\]")
_GO = Template(
    """\
{{ if .System }}$before_system{{ .System }}$after_system{{ else }}$plain_start{{ end }}
{{- range $$i, $$m := .Messages }}{{ $$last := eq (len (slice $$.Messages $$i)) 1 }}
{{- if eq .Role "user" }}{{ .Content }}{{ if $$last }}$prompt{{ else }}$after_user{{ end }}
{{- else if eq .Role "assistant" }}{{ .Content }}{{ if not $$last }}$after_assistant{{ end }}
{{- end }}{{ end }}"""
)
Chat = Callable[[Sequence[str]], str]  # gives the prompt for messages in these roles


@dataclass(frozen=True)
class _Turns:
    """What a chat template puts around the messages."""

    plain_start: str  # before the first message, if there is no system prompt
    before_system: str
    after_system: str
    after_user: str
    after_assistant: str
    prompt: str  # after the user's last message

    @staticmethod
    def of(chat: Chat) -> "_Turns | None":
        """Return them if they give the template's own text for a longer conversation."""
        start, after_user, after_assistant, prompt = _between(chat, "user", "assistant", "user")
        try:
            before_system, after_system, _ = _between(chat, "system", "user")
        except TemplateError:  # it takes no system prompt, which then leads the first message
            before_system, after_system = start, "\n\n"
        else:  # this raises if the system prompt moves as the conversation goes on
            _between(chat, "system", "user", "assistant", "user")
        longer = _between(chat, *["user", "assistant"] * 2, "user")
        if longer != [start, *[after_user, after_assistant] * 2, prompt]:
            return None
        return _Turns(start, before_system, after_system, after_user, after_assistant, prompt)

    def in_go(self, start_token: str) -> str:
        """Ollama adds the `start_token` itself."""
        texts = {name: _literal(text) for name, text in vars(self).items()}
        starts = {
            x: _literal(getattr(self, x).removeprefix(start_token)) for x in ("plain_start", "before_system")
        }
        return _GO.substitute(texts | starts)


def modelfile(header: Header, file: str) -> str:
    """Return one for the `file`, whose name is plain, with the model's chat template and sampling."""
    metadata, lines = header.metadata, [f"FROM ./{file}"]
    if (template := metadata.get("tokenizer.chat_template")) is not None:
        tokens = header.strings("tokenizer.ggml.tokens")
        ids = (metadata.get(f"tokenizer.ggml.{each}_token_id", "") for each in ("bos", "eos", "eot", "eom"))
        start, *ends = (tokens[int(x)] if x.isdecimal() and int(x) < len(tokens) else "" for x in ids)
        try:
            turns = _Turns.of(_chat(template, start, ends[0]))
        except Exception:  # a template is a program, and may raise anything
            turns = None
        if turns:
            adds_start = _adds_start(metadata)
            lines.append(f'TEMPLATE """{turns.in_go(start * adds_start)}"""')
            stop = _MARKER.match(turns.after_assistant.lstrip())
            lines += [f'PARAMETER stop "{stop[0]}"'] if stop and stop[0] in ends else []
        else:
            note("The chat template does not translate for Ollama. Add a TEMPLATE to the Modelfile.")
    for key, name in _SAMPLING.items():
        if re.fullmatch(r"[\d.e+-]+", value := metadata.get(f"general.sampling.{key}", "")):
            lines.append(f"PARAMETER {name} {value}")
    return "\n".join(lines) + "\n"


def _adds_start(metadata: Mapping[str, str]) -> bool:
    is_usual = (
        metadata.get("tokenizer.ggml.model") == "llama" or metadata.get("tokenizer.ggml.pre") == "llama-bpe"
    )
    return metadata.get("tokenizer.ggml.add_bos_token", str(is_usual).lower()) == "true"


def _chat(template: str, start: str, end: str) -> Chat:
    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    given = {"bos_token": start, "eos_token": end, "add_generation_prompt": True}
    given |= {"raise_exception": refuse, "strftime_now": lambda format: _DATE}
    # transformers' mark of the assistant's part prints nothing.
    marked = re.sub(
        r"(\{%-?\s*)endgeneration\b", r"\1endif", re.sub(r"(\{%-?\s*)generation\b", r"\1if 1", template)
    )
    compiled = environment.from_string(marked, given)
    return lambda roles: compiled.render(
        messages=[{"role": role, "content": _SAID.format(number)} for number, role in enumerate(roles)]
    )


def _between(chat: Chat, *roles: str) -> list[str]:
    """Return the text before, between and after the messages, which must each come once and in order."""
    pieces = re.split(_SAID.format(r"(\d+)"), chat(roles))
    if pieces[1::2] != list(map(str, range(len(roles)))):
        raise TemplateError("it drops, repeats or reorders messages")
    return pieces[::2]


def _literal(text: str) -> str:
    """Return Go actions that print the text. With no quote left in it, nothing can end the template."""
    escaped = (
        "".join(r"\x22" if x == '"' else json.dumps(x, ensure_ascii=False)[1:-1] for x in part)
        for part in text.split(_DATE)
    )
    return "{{ currentDate }}".join(f'{{{{ "{each}" }}}}' if each else "" for each in escaped)
