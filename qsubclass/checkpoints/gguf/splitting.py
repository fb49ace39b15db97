"""How a tokenizer splits text before merging, and the names of llama.cpp's built-in rules."""

from typing import Any, NamedTuple

SPACE = "▁"
_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BLANKS = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS, _LEAD = r"\p{N}", r"\p{N}{1,3}", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _by_words(digits: str) -> str:
    return _SUFFIXES + "|" + _LEAD + r"\p{L}+|" + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n]*" + _BLANKS


def _by_case(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}|"
    return words + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _BLANKS


_WITH_MARKS = (
    _SUFFIXES + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _BLANKS
)


class Rule(NamedTuple):
    patterns: tuple[str, ...]
    """Applied one after another; each match becomes a piece"""
    ignore_merges: bool = False
    """Whether a piece that is in the vocabulary is taken whole"""


_RULES = {
    "gpt-2 phi-2 mpt olmo": Rule((_GPT2,)),
    "smollm starcoder refact command-r": Rule((_DIGIT, _GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 pixtral lfm2": Rule((_by_words(_THREE_DIGITS),), True),
    "smaug-bpe dbrx": Rule((_by_words(_THREE_DIGITS),)),
    "qwen2 deepseek-r1-qwen stablelm2": Rule((_by_words(_DIGIT),)),
    "qwen35": Rule((_WITH_MARKS,)),
    "tekken": Rule((_by_case(_DIGIT),), ignore_merges=True),
    "gpt-4o llama4": Rule((_by_case(_THREE_DIGITS, _SUFFIXES + "?"),)),
}
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
"""For byte-level BPE, by `tokenizer.ggml.pre`. A rule's first name is the one that is written."""


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    """A normalizer or a pre-tokenizer of tokenizer.json, as a flat list."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    inner = stage.get("pretokenizers") or stage.get("normalizers") or ()
    return [step for one in inner for step in _steps(one)]


def _unknown(steps: list[dict[str, Any]]) -> ValueError:
    names = [
        step["type"] + "".join(f"({text})" for text in step.get("pattern", {}).values())
        for step in steps
    ]
    known = ", ".join(names.split()[0] for names in _RULES)
    return ValueError(
        f"format 'gguf' does not know this tokenizer's pre-tokenizer, {' + '.join(names) or None}. "
        f"It takes SentencePiece's, and byte-level BPE as in {known}. Use "
        "format='compressed-tensors'."
    )


def rule_name(spec: dict[str, Any]) -> str:
    """llama.cpp's name for the splitting in a byte-level tokenizer.json."""
    # llama.cpp normalizes nothing. Nearly all text is in NFC as it is.
    steps = [step for step in _steps(spec["normalizer"]) if step["type"] != "NFC"]
    steps += _steps(spec["pre_tokenizer"])
    if not steps or steps[-1]["type"] != "ByteLevel" or steps[-1]["add_prefix_space"]:
        raise _unknown(steps)
    patterns = []
    for step in steps[:-1]:
        if step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(_DIGIT)
        elif step["type"] == "Split" and (step["behavior"], step["invert"]) in (
            ("Isolated", False),
            ("Removed", True),  # the same, for patterns that match all text
        ):
            patterns.append(step["pattern"].get("Regex"))
        else:
            raise _unknown(steps)
    patterns += [_GPT2] * steps[-1]["use_regex"]
    rule = Rule(tuple(patterns), spec["model"]["ignore_merges"])
    if not spec["model"]["merges"] and not rule.ignore_merges:
        return "gpt-2"  # each byte is a token, wherever the text is split
    # llama.cpp has some patterns with only one value of `ignore_merges`. A trained vocabulary's
    # merges lead to each of its tokens, so the two nearly always agree.
    alike = [name for name in RULES if RULES[name].patterns == rule.patterns]
    if not alike:
        raise _unknown(steps)
    return next((name for name in alike if RULES[name] == rule), alike[0])


def adds_space(spec: dict[str, Any]) -> bool:
    """Whether a SentencePiece-style tokenizer.json puts a space before the text."""
    steps = _steps(spec["normalizer"]) + _steps(spec["pre_tokenizer"])
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    if steps[:1] == [replace] and [step.get("pattern") for step in steps[1:]] == [{"String": " "}]:
        return False  # Gemma's, which splits at the spaces that it has just replaced
    if steps in ([replace], [{"type": "Prepend", "prepend": SPACE}, replace]):
        return len(steps) == 2
    if [(step.get("replacement"), step.get("split")) for step in steps] == [(SPACE, False)]:
        return steps[0]["prepend_scheme"] != "never"
    raise _unknown(steps)
