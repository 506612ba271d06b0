"""A rendered conversation to ids with the `tokenizers` package, which finds an added token wherever its text is."""

import secrets
from collections.abc import Callable, Mapping

import tokenizers

from warpsmith.checkpoint.tokenizer.markup import is_markup

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


class ControlledEncoder:
    """An encoder in which only markup makes a control token.

    If plain text spells one, a twin tokenizer encodes the prompt again. It knows control tokens only by secret aliases.

    Cutting the text at its markup instead would lose the spaces that some tokens swallow and that SentencePiece adds.
    """

    def __init__(self, backend: tokenizers.Tokenizer, is_written: Callable[[str], bool]) -> None:
        added = backend.get_added_tokens_decoder()
        self._backend = backend
        self._controls = {
            id: token.content for id, token in added.items() if token.special or is_written(token.content)
        }
        secret = secrets.token_hex(8)
        self._aliases = {id: f"<{secret}{id}>" for id in self._controls}
        self._twin, self._originals = _twin(backend, added, self._aliases)

    def encode(self, text: str) -> list[int]:
        [encoding] = self._backend.encode_batch([text], add_special_tokens=False)  # a batch lets other threads run
        ids: list[int] = encoding.ids
        pieces: list[str] = []
        done, forged = 0, False
        for index, id in enumerate(ids):
            if word := self._controls.get(id):
                at = text.find(word, *encoding.token_to_chars(index) or (0, 0))
                if at >= 0 and is_markup(text, word, at):
                    pieces += (text[done:at], self._aliases[id])
                    done = at + len(word)
                else:
                    forged = True
        if not forged:
            return ids
        del encoding
        [encoding] = self._twin.encode_batch_fast(["".join([*pieces, text[done:]])], add_special_tokens=False)
        # A model with a control token among its own pieces can still merge its way there.
        spelled = {id: self._characters(id) for id in self._controls.keys() & encoding.ids - self._originals.keys()}
        return [each for id in encoding.ids for each in spelled.get(id) or [self._originals.get(id, id)]]

    def _characters(self, id: int) -> list[int]:
        model = self._backend.model
        if [token.id for token in model.tokenize("\U0010ffff")] == [id]:  # it stands for an unknown character
            return [id]
        return [token.id for character in self._controls[id] for token in model.tokenize(character)]


def _twin(
    backend: tokenizers.Tokenizer, added: Mapping[int, tokenizers.AddedToken], aliases: Mapping[int, str]
) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
    """A tokenizer with the same model and aliased added tokens, and a map from their ids to the original's."""
    twin = tokenizers.Tokenizer(backend.model)
    for stage in ("normalizer", "pre_tokenizer"):
        if (step := getattr(backend, stage)) is not None:
            setattr(twin, stage, step)
    words = {id: aliases.get(id, token.content) for id, token in added.items()}
    flags = {id: {flag: getattr(token, flag) for flag in _FLAGS} for id, token in added.items()}
    twin.add_tokens([tokenizers.AddedToken(word, **flags[id]) for id, word in words.items()])
    twin_ids = {token.content: id for id, token in twin.get_added_tokens_decoder().items()}
    return twin, {twin_ids[word]: id for id, word in words.items()}
