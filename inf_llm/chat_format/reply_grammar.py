"""The grammar of a whole chat reply: its reasoning, and then calls of tools or an answer."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .call_parser import Schema, Tool, function_of, resolved
from .reply_formats import CallFormat, Keywords, ReasoningFormat

# Left free to add white space, a small model may never stop adding it.
SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY = r"(.|\n)*"
_SPACE = r"/\n{1,2}/?"
_UNENFORCED = ("pattern", "format", "minLength", "maxLength")
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[1-9]")  # Or back, at a group.


def loosened(schema: Any) -> Any:
    """Without the patterns that llguidance cannot follow. It skips other such rules by itself, if it is lenient."""
    if isinstance(schema, list):
        return list(map(loosened, schema))
    if not isinstance(schema, Mapping):
        return schema
    return {
        name: value if name in ("const", "enum") else loosened(value)
        for name, value in schema.items()
        if not (name == "pattern" and isinstance(value, str) and _LOOKS_AROUND.search(value))
    }


@dataclass(frozen=True)
class ReplyPlan:
    """What a reply may be. `answer` is a grammar for it, and `prompt_end` the text that it follows."""

    answer: str | None
    prompt_end: str
    reasoning: ReasoningFormat | None
    calls: CallFormat | None
    tools: Sequence[Tool]
    must_call: bool
    calls_once: bool


class _Lark:
    """Collects rules. `tokens` are the added ones, which a grammar must name by id: no text matches them."""

    def __init__(self, tokens: Mapping[str, int], has_answer: bool) -> None:
        self.rules: list[str] = []
        self._has_answer = has_answer
        self._tokens = tokens
        names = sorted(tokens, key=len, reverse=True)
        self._token = re.compile(f"({'|'.join(map(re.escape, names))})" if names else "(?!)")

    def rule(self, *alternatives: str, options: str = "") -> str:
        body = " | ".join(each.strip() or '""' for each in alternatives)
        self.rules.append(f"r{len(self.rules)}{options}: {body}")
        return f"r{len(self.rules) - 1}"

    def literal(self, text: str) -> str:
        parts = list(filter(None, self._token.split(text)))
        # The lexer never goes back, so a call in JSON must be cut up just as an answer in JSON is.
        if self._has_answer and text.startswith("{"):
            parts = re.findall(r'"[^"]*"|[:,] |.', text, re.DOTALL)
        return " ".join(f"<[{self._tokens[part]}]>" if part in self._tokens else json.dumps(part) for part in parts)

    def up_to(self, end: str) -> str:
        """Any text, and then `end`."""
        first, *rest = self._token.split(end)
        if not first:
            return f"/{_ANY}/ {self.literal(end)}"
        return f"{self.rule(f'/{_ANY}{_escaped(first)}/', options='[lazy]')} {self.literal(''.join(rest))}"

    def without(self, mark: str) -> str:
        """Any text that does not hold `mark`."""
        if self._token.match(mark):
            return f"/{_ANY}/"
        self.rules.append(f"T{len(self.rules)}: /{_ANY}/ & ~/{_ANY}{_escaped(mark)}{_ANY}/")
        return f"T{len(self.rules) - 1}"

    def json(self, schema: object, is_strict: bool) -> str:
        own = schema if isinstance(schema, Mapping) else {}
        own = own if is_strict else loosened(own)
        return self.rule("%json " + json.dumps({**own, "x-guidance": SPACING | {"lenient": not is_strict}}))


def reply_grammar(plan: ReplyPlan, tokens: Mapping[str, int]) -> str:
    lark = _Lark(tokens, bool(plan.answer))
    reasoning = plan.reasoning
    endings = []
    if not plan.must_call:
        body = "@answer" if plan.answer else lark.without(plan.calls.mark if plan.calls else "")
        endings.append(f"{lark.literal(reasoning.answer if reasoning else '')} {body}")
    if plan.calls and plan.tools:
        endings.append(_calls(lark, plan, plan.calls))
    start = f"start: {_reasoning(lark, plan)} {lark.rule(*endings)}"
    grammars = [{"name": "reply", "lark_grammar": "\n".join([start, *lark.rules])}]
    if plan.answer and not plan.must_call:
        is_json = plan.answer.lstrip().startswith("{")
        answer = json.loads(plan.answer)["grammars"][0] if is_json else {"lark_grammar": plan.answer}
        grammars.append(answer | {"name": "answer"})
    return json.dumps({"grammars": grammars})


def _reasoning(lark: _Lark, plan: ReplyPlan) -> str:
    """The template may have opened it, or have opened and closed it to turn it off."""
    reasoning = plan.reasoning
    end = plan.prompt_end.rstrip()
    if reasoning is None or end.endswith(reasoning.close):
        return ""
    rest = f"{lark.up_to(reasoning.close)} {lark.literal(reasoning.then) or _SPACE}"
    return rest if end.endswith(reasoning.open) else lark.rule(f"{lark.literal(reasoning.open)} {rest}", "")


def _calls(lark: _Lark, plan: ReplyPlan, style: CallFormat) -> str:
    def one_of(before: str) -> str:
        functions = map(function_of, plan.tools)
        each = (f"{lark.literal(before.replace('NAME', f['name']))} {_arguments(lark, f, style)}" for f in functions)
        return f"{lark.rule(*each)} {lark.literal(style.after)}"

    opening, first = "", style.around[0] + style.before
    if style.has_preamble and not (plan.must_call or plan.answer):
        opening = lark.up_to(style.mark)
        first = first.removeprefix(style.mark)
    more = ""
    if style.between is not None and not plan.calls_once:
        more = f"({lark.literal(style.between)} {one_of(style.before)})*"
    return f"{opening} {one_of(first)} {more} {lark.literal(style.around[1])}"


def _arguments(lark: _Lark, function: Schema, style: CallFormat) -> str:
    schema = {"type": "object", **(function.get("parameters") or {"additionalProperties": False})}
    is_strict = bool(function.get("strict"))
    if style.keywords is None:
        return lark.json(schema, is_strict)
    # From the last argument backwards: the rest of them if none has been written yet, and if one has.
    from_none = from_some = ""
    between = lark.literal(style.keywords.between)
    for key, own in reversed(resolved(schema, schema).get("properties", {}).items()):
        argument = f"{_keyword(lark, key, own, schema, style.keywords, is_strict)} {from_some}"
        if key in resolved(schema, schema).get("required", ()):
            from_none = lark.rule(argument)
            from_some = lark.rule(f"{between} {argument}")
        else:
            from_none = lark.rule(argument, from_none)
            from_some = lark.rule(f"{between} {argument}", from_some)
    return from_none


def _keyword(lark: _Lark, key: str, own: object, root: Schema, style: Keywords, is_strict: bool) -> str:
    before = lark.literal(style.before.replace("KEY", key))
    schema = resolved(own, root)
    definitions = {name: root[name] for name in ("$defs", "definitions") if name in root}
    if not (style.quotes and isinstance(schema, Mapping)):
        value = lark.json({**own, **definitions} if isinstance(own, Mapping) else {}, is_strict)
        return lark.rule(f"{before} {value} {lark.literal(style.after)}")

    values = []
    for option in _options(schema):
        choices = option.get("enum", [option["const"]] if "const" in option else None)
        if choices is not None:
            texts = (x.join(style.quotes) if isinstance(x, str) else json.dumps(x) for x in choices)
            values += [lark.literal(text + style.after) for text in texts]
        elif option.get("type", "string") != "string":
            values.append(f"{lark.json({**option, **definitions}, is_strict)} {lark.literal(style.after)}")
        elif is_strict and (unenforced := [name for name in _UNENFORCED if name in option]):
            raise ValueError(
                f"this model writes strings unquoted, so strict cannot enforce the {unenforced[0]} of {key}"
            )
        else:
            values.append(f"{lark.literal(style.quotes[0])} {lark.up_to(style.quotes[1] + style.after)}")
    return lark.rule(f"{before} {lark.rule(*values)}")


def _options(schema: Schema) -> list[Schema]:
    """Its alternatives, each of one type."""
    if union := schema.get("anyOf") or schema.get("oneOf"):
        return [option for each in union if isinstance(each, Mapping) for option in _options(each)]
    if isinstance(schema.get("type"), list) and "enum" not in schema:
        return [{**schema, "type": name} for name in schema["type"]]
    return [schema]


def _escaped(text: str) -> str:
    """For a regular expression in Lark."""
    return "".join(character if character.isalnum() else f"\\x{{{ord(character):x}}}" for character in text)
