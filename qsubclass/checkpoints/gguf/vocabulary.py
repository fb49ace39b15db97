"""A transformers tokenizer to and from a file's `tokenizer.*` keys."""

import json
import re
from typing import Any

from gguf import Keys, TokenType

from qsubclass.checkpoints.gguf import splitting
from qsubclass.checkpoints.gguf.splitting import SPACE
from qsubclass.formats.gguf.reading import GgufFile
from qsubclass.storage.reading import CheckpointError

_KEY, _TEMPLATE = "tokenizer.ggml.", Keys.Tokenizer.CHAT_TEMPLATE
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_ENDS = ("eos", "eot", "eom")
# llama.cpp stops at these too, so its files often leave their ids out.
_USUAL_ENDS = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>"}
_LONGEST_PIECE = 256


def to_metadata(tokenizer: Any, vocab_size: int, generation: Any) -> dict[str, Any]:
    """`generation` is the model's generation config, which may have more tokens to end on."""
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
    return {_KEY + key: value for key, value in keys.items()} | _templates(tokenizer.chat_template)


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
    ends = [ids["eos"], *(ends if isinstance(ends, list | tuple) else [ends])]
    ids |= dict(zip(_ENDS, dict.fromkeys(end for end in ends if end is not None), strict=False))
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


def token_ids(file: GgufFile, vocab_size: int) -> dict[str, Any]:
    """The bos, eos and pad ids, as a config names them."""
    ids, (tokens, types) = _special_ids(file, vocab_size), _read_tokens(file)
    ends = [ids[key] for key in _ENDS if key in ids]
    ends += [
        n
        for n, token in enumerate(tokens)
        if types[n] == TokenType.CONTROL and token in _USUAL_ENDS
    ]
    ends = list(dict.fromkeys(ends))
    return {
        "bos_token_id": ids.get("bos"),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": ids.get("padding"),
    }


def _special_ids(file: GgufFile, count: int) -> dict[str, int]:
    sentencepiece = file.get(_KEY + "model", str, "") == "llama"
    usual = {"unknown": 0, "bos": 1, "eos": 2} if sentencepiece else {}
    keys = (*_ROLES.values(), *_ENDS)
    ids = {key: file.get(f"{_KEY}{key}_token_id", int, usual.get(key, -1)) for key in keys}
    return {key: number for key, number in ids.items() if 0 <= number < count}


def _read_tokens(file: GgufFile) -> tuple[list[str], list[int]]:
    tokens = file.array(_KEY + "tokens", str, [])
    return tokens, _for_each(file, "token_type", int(TokenType.NORMAL), len(tokens))


def _for_each(file: GgufFile, key: str, usual: Any, count: int) -> list[Any]:
    values = file.array(_KEY + key, type(usual), [usual] * count)
    if len(values) != count:
        raise CheckpointError(f"{file.path}: {_KEY}{key} must have one value for each token")
    return values


def from_metadata(file: GgufFile) -> Any:
    """A tokenizer that does what llama.cpp does with this file."""
    import transformers
    from tokenizers import AddedToken, processors

    kind, (tokens, types) = file.get(_KEY + "model", str, "none"), _read_tokens(file)
    if kind not in ("gpt2", "llama") or not tokens:
        raise CheckpointError(f"{file.path} has no tokenizer that can be read: it is {kind!r:.60}")
    count = len(tokens)
    while count and types[count - 1] == TokenType.UNUSED:  # the embedding's spare rows
        count -= 1
    vocab = {token: number for number, token in enumerate(tokens[:count])}
    special = {key: tokens[number] for key, number in _special_ids(file, count).items()}
    if kind == "llama":
        scores = _for_each(file, "scores", 0.0, len(tokens))
        backend, usual_bos = _sentencepiece(file, vocab, scores, special.get("unknown")), True
    else:
        backend = _byte_level(file, vocab)
        usual_bos = backend.model.ignore_merges  # llama.cpp sets both for the same rules
    backend.add_tokens(
        [
            AddedToken(token, special=types[number] != TokenType.USER_DEFINED, normalized=False)
            for token, number in vocab.items()
            if types[number] in (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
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


def _byte_level(file: GgufFile, vocab: dict[str, int]) -> Any:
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
    file: GgufFile, vocab: dict[str, int], scores: list[float], unknown: str | None
) -> Any:
    from tokenizers import Tokenizer, decoders, models, normalizers

    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=lambda token: -scores[vocab[token]])
        if len(token) <= _LONGEST_PIECE
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    model = models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend, prefixed = Tokenizer(model), file.get(_KEY + "add_space_prefix", bool, True)
    backend.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(SPACE)] * prefixed, normalizers.Replace(" ", SPACE)]
    )
    joining = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(joining + [decoders.Strip(" ", 1)] * prefixed)
    return backend
