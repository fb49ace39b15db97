"""A transformers tokenizer to and from a file's `tokenizer.*` keys."""

import itertools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gguf import Keys, TokenType

from qsubclass.checkpoints.gguf import splitting
from qsubclass.checkpoints.gguf.splitting import SPACE
from qsubclass.diagnostics import warn_once
from qsubclass.formats.gguf.reading import GgufFile, Metadata
from qsubclass.formats.settings import Settings
from qsubclass.storage.reading import CheckpointError

_KEY, _TEMPLATE = "tokenizer.ggml.", Keys.Tokenizer.CHAT_TEMPLATE
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_ENDS = ("eos", "eot", "eom")
# llama.cpp stops at these too, so its files often leave their ids out.
_USUAL_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>"}
_USUAL_ENDS |= {"<|end|>", "<|return|>", "<|call|>", "<end_of_turn>", "<turn|>"}
OWN_KEY, OWN_VERSION = "qsubclass.tokenizer", 1
"""What the tokenizer does that llama.cpp has no key for"""
_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")
_STRIPPING_NAME = re.compile("phi-?3", re.IGNORECASE)
"""In a model of such a name, llama.cpp takes off the whitespace that follows a special token"""
_LONGEST_PIECE = 256


def to_metadata(
    tokenizer: Any, vocab_size: int, generation: Any, name: str
) -> tuple[dict[str, Any], str]:
    """The keys, and the model's `name` as the file must have it.

    `generation` is the model's generation config, which may have more tokens to end on.
    """
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise TypeError(
            "format 'gguf' needs a transformers tokenizer that is backed by `tokenizers`, not a "
            f"{type(tokenizer).__name__}"
        )
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    model = spec["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise ValueError(
            f"format 'gguf' takes byte-level and SentencePiece-style BPE, not this {model['type']} "
            "tokenizer: use format='compressed-tensors'"
        )
    tokens, types = _tokens(spec, vocab_size)
    keys: dict[str, Any]
    if model["byte_fallback"] and _BYTES[0] in model["vocab"]:
        keys = {"model": "llama", "pre": "default", "add_space_prefix": splitting.adds_space(spec)}
        # llama.cpp joins the pair whose result scores highest, as BPE takes the earliest merge.
        merges = list(enumerate(model["merges"]))
        scores = {left + right: -float(rank) for rank, (left, right) in reversed(merges)}
        keys["scores"] = [scores.get(token, -1e9) for token in tokens]
        marked = dict.fromkeys(_BYTES, TokenType.BYTE) | {tokenizer.unk_token: TokenType.UNKNOWN}
        types = [marked.get(token, kind) for token, kind in zip(tokens, types, strict=True)]
    else:
        keys = {"model": "gpt2", "pre": splitting.rule_name(spec)}
        # The list may not be empty, and no byte is spelt with that character.
        keys["merges"] = [" ".join(pair) for pair in model["merges"] or [(SPACE, SPACE)]]
    keys |= {"tokens": tokens, "token_type": list(map(int, types))}
    keys |= _special_keys(tokenizer, vocab_size, generation)
    keys = {_KEY + key: value for key, value in keys.items()} | _templates(tokenizer.chat_template)
    flags = {t["id"]: [flag for flag in _FLAGS if t[flag]] for t in spec["added_tokens"]}
    own = {"version": OWN_VERSION, "flags": {number: on for number, on in flags.items() if on}}
    own |= {stage: spec[stage] for stage in ("normalizer", "pre_tokenizer")}
    strips = any({"lstrip", "rstrip"} & set(on) for on in flags.values())
    if tokenizer.chat_template and (
        strips or keys.get(_KEY + "add_space_prefix") or _STRIPPING_NAME.search(name)
    ):
        keys, name = _agreeing_on_chats(tokenizer, keys, name)
    return keys | {OWN_KEY: json.dumps(own)}, name


def _agreeing_on_chats(
    tokenizer: Any, keys: dict[str, Any], name: str
) -> tuple[dict[str, Any], str]:
    """The keys and the name with which llama.cpp gives a chat this tokenizer's tokens."""
    turns = [{"role": role, "content": "a b"} for role in ("user", "assistant", "user")]
    try:
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    except Exception:  # a template may raise anything, and then makes no chats to agree on
        return keys, name
    wanted, plain = (
        tokenizer.encode(text, add_special_tokens=False),
        _STRIPPING_NAME.sub("phi", name),
    )
    unspaced = keys | {_KEY + "add_space_prefix": False}
    names = [name, plain if plain != name else f"{name}-phi3"]
    for some, called in itertools.product(
        [keys, unspaced][: 1 + keys.get(_KEY + "add_space_prefix", 0)], names
    ):
        if _STRIPPING_NAME.search(called) and not {"</s>", "<s>", "<unk>", "<|endoftext|>"} <= set(
            keys[_KEY + "tokens"]
        ):
            continue  # llama.cpp would look for these
        trial = from_metadata(Metadata(Path(), some | {"general.name": called}))
        if trial.encode(text, add_special_tokens=False) == wanted:
            if some is unspaced:
                warn_once(
                    "llama.cpp puts a space after every special token, or before no text at all. "
                    "The file says none, so that chats are right: start other texts with a space."
                )
            return some, called
    raise ValueError(
        "llama.cpp would give every chat other tokens than this tokenizer does, since it treats "
        "whitespace beside special tokens otherwise: use format='compressed-tensors'"
    )


def _tokens(spec: dict[str, Any], vocab_size: int) -> tuple[list[str], list[int]]:
    """One for each row of the embedding, and their types."""
    known = {number: (token, TokenType.NORMAL) for token, number in spec["model"]["vocab"].items()}
    for added in spec["added_tokens"]:
        known[added["id"]] = (
            added["content"],
            TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED,
        )
    if max(known, default=0) >= vocab_size:
        raise ValueError(
            f"the tokenizer has ids up to {max(known):,}, but the model has only {vocab_size:,} "
            "tokens: pass the model's own tokenizer"
        )
    rows = [known.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(vocab_size)]
    return [token for token, _ in rows], [kind for _, kind in rows]


def _special_keys(tokenizer: Any, vocab_size: int, generation: Any) -> dict[str, Any]:
    ids = {key: getattr(tokenizer, f"{role}_token_id") for role, key in _ROLES.items()}
    ends = generation.eos_token_id
    ends = [end for end in (ends if isinstance(ends, list | tuple) else [ends]) if end is not None]
    # There are three places. The model's own ends come first, unless `eos` is appended to texts.
    appended = tokenizer.encode("a")[-1:] == [ids["eos"]] and ids["eos"] is not None
    leads = appended or ids["eos"] in ends[:3] or len(ends) < 3
    ends = [ids["eos"], *ends] if leads and ids["eos"] is not None else ends
    ids |= dict(zip(_ENDS, dict.fromkeys(ends), strict=False))
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    for bos, eos in ((False, False), (True, False), (False, True), (True, True)):
        if whole == [ids["bos"]] * bos + bare + [ids["eos"]] * eos:
            valid = {key: n for key, n in ids.items() if n is not None and 0 <= n < vocab_size}
            keys = {f"{key}_token_id": number for key, number in valid.items()}
            return keys | {"add_bos_token": bos, "add_eos_token": eos}
    raise ValueError(
        "llama.cpp adds only the bos_token before a text and the eos_token after it, but this "
        f"tokenizer makes {tokenizer.convert_ids_to_tokens(whole)} of 'a'"
    )


def _templates(templates: str | dict[str, str] | None) -> dict[str, Any]:
    named = templates if isinstance(templates, dict) else {"default": templates}
    named = {re.sub(r"\W", "_", name): text for name, text in named.items() if text}
    keys: dict[str, Any] = {_TEMPLATE: named.pop("default")} if "default" in named else {}
    keys |= {f"{_TEMPLATE}.{name}": text for name, text in named.items()}
    return keys | ({f"{_TEMPLATE}s": list(named)} if named else {})


def token_ids(file: Metadata, vocab_size: int) -> dict[str, Any]:
    """The bos, eos and pad ids, as a config names them."""
    ids, (tokens, types) = _special_ids(file, vocab_size), _read_tokens(file)
    ends = [ids[key] for key in _ENDS if key in ids]
    ends += [
        n
        for n, token in enumerate(tokens)
        if types[n] == TokenType.CONTROL and token in _USUAL_ENDS
    ]
    if {"<|return|>", "<|call|>"} <= set(tokens):  # there `<|end|>` only ends a part of an answer
        ends = [end for end in ends if end >= len(tokens) or tokens[end] != "<|end|>"]
    ends = list(dict.fromkeys(ends))
    return {
        "bos_token_id": ids.get("bos"),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": ids.get("padding"),
    }


def _special_ids(file: Metadata, count: int) -> dict[str, int]:
    sentencepiece = file.get(_KEY + "model", str, "") == "llama"
    usual = {"unknown": 0, "bos": 1, "eos": 2} if sentencepiece else {}
    keys = (*_ROLES.values(), *_ENDS)
    ids = {key: file.get(f"{_KEY}{key}_token_id", int, usual.get(key, -1)) for key in keys}
    return {key: number for key, number in ids.items() if 0 <= number < count}


def _read_tokens(file: Metadata) -> tuple[list[str], list[int]]:
    tokens = file.array(_KEY + "tokens", str, [])
    return tokens, _for_each(file, "token_type", int(TokenType.NORMAL), len(tokens))


def _for_each(file: Metadata, key: str, usual: Any, count: int) -> list[Any]:
    values = file.array(_KEY + key, type(usual), [usual] * count)
    if len(values) != count:
        raise CheckpointError(f"{file.path}: {_KEY}{key} must have one value for each token")
    return values


def from_metadata(file: Metadata) -> Any:
    """A tokenizer that does what the saved one did; or else, what llama.cpp does with this file."""
    import transformers
    from tokenizers import AddedToken, processors

    kind, (tokens, types) = file.get(_KEY + "model", str, "none"), _read_tokens(file)
    if kind not in ("gpt2", "llama", "gemma4") or not tokens:
        raise CheckpointError(f"{file.path} has no tokenizer that can be read: it is {kind!r:.60}")
    count = len(tokens)
    while count and types[count - 1] == TokenType.UNUSED:  # the embedding's spare rows
        count -= 1
    vocab = {token: number for number, token in enumerate(tokens[:count])}
    special = {key: tokens[number] for key, number in _special_ids(file, count).items()}
    if kind != "gpt2":
        scores = _for_each(file, "scores", 0.0, len(tokens))
        backend, usual_bos = _sentencepiece(file, vocab, scores, special.get("unknown")), True
    else:
        backend = _byte_level(file, vocab)
        usual_bos = backend.model.ignore_merges  # llama.cpp sets both for the same rules
    whole = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
    flags = _own_flags(file, backend) or _usual_flags(file, tokens)
    backend.add_tokens(
        [
            AddedToken(token, special=types[number] != TokenType.USER_DEFINED, **flags(number))
            for token, number in vocab.items()
            if types[number] in whole
        ]
    )
    usual = {"bos": usual_bos, "eos": False}
    added = [k for k in usual if k in special and file.get(f"{_KEY}add_{k}_token", bool, usual[k])]
    before, after = (["bos"] * ("bos" in added), ["eos"] * ("eos" in added))
    backend.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[
            {"id": key, "ids": [vocab[special[key]]], "tokens": [special[key]]} for key in added
        ],
    )
    default = file.get(_TEMPLATE, str, "")
    named = {n: file.get(f"{_TEMPLATE}.{n}", str) for n in file.array(f"{_TEMPLATE}s", str, [])}
    named |= {"default": default} if named and default else {}
    # A config may end on an ordinary character, which as a special token would vanish from texts.
    roles = {f"{r}_token": special[k] for r, k in _ROLES.items() if len(special.get(k, "")) > 1}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=named or default or None, **roles
    )


def _usual_flags(file: Metadata, tokens: list[str]) -> Callable[[int], dict[str, bool]]:
    strips = bool(_STRIPPING_NAME.search(file.get("general.name", str, "")))
    kept = ("<unk>", "<s>", "<|endoftext|>")
    return lambda number: {"normalized": False, "rstrip": strips and tokens[number] not in kept}


def _own_flags(file: Metadata, backend: Any) -> Callable[[int], dict[str, bool]] | None:
    """Gives `backend` the stages that we saved, if we did, and returns each added token's flags."""
    from tokenizers import Tokenizer, models

    own = file.manifest(OWN_KEY, OWN_VERSION) if isinstance(file, GgufFile) else None
    if own is None:
        return None
    flags = Settings(own, f"{file.path}, {OWN_KEY}").section("flags")
    stages = {stage: own.get(stage) for stage in ("normalizer", "pre_tokenizer")}
    try:
        saved = Tokenizer.from_str(
            json.dumps(json.loads(Tokenizer(models.BPE()).to_str()) | stages)
        )
    except Exception as error:  # `tokenizers` raises no narrower class
        raise CheckpointError(f"{file.path}: {OWN_KEY} is damaged: {error}") from None
    backend.normalizer, backend.pre_tokenizer = saved.normalizer, saved.pre_tokenizer
    return lambda number: {flag: flag in flags.names(str(number)) for flag in _FLAGS}


def _byte_level(file: Metadata, vocab: dict[str, int]) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    name = file.get(_KEY + "pre", str, "default")
    if name not in splitting.RULES:
        raise CheckpointError(
            f"{file.path}: the pre-tokenizer {name!r:.60} is not supported; this library reads "
            f"{', '.join(splitting.RULES)}"
        )
    rule = splitting.RULES[name]
    pairs = (merge.partition(" ")[::2] for merge in file.array(_KEY + "merges", str))
    merges = [(a, b) for a, b in pairs if a in vocab and b in vocab and a + b in vocab]
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=rule.ignore_merges))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(
    file: Metadata, vocab: dict[str, int], scores: list[float], unknown: str | None
) -> Any:
    from tokenizers import Tokenizer, decoders, models, normalizers

    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=lambda token: -scores[vocab[token]])
        if len(token) <= _LONGEST_PIECE
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    if file.get(_KEY + "model", str) == "gemma4":  # which lists its merges, and has no true scores
        pairs = (merge.partition(" ")[::2] for merge in file.array(_KEY + "merges", str))
        merges = [(a, b) for a, b in pairs if a in vocab and b in vocab and a + b in vocab]
    model = models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend, prefixed = Tokenizer(model), file.get(_KEY + "add_space_prefix", bool, True)
    backend.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(SPACE)] * prefixed, normalizers.Replace(" ", SPACE)]
    )
    joining = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(joining + [decoders.Strip(" ", 1)] * prefixed)
    return backend
