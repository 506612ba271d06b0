from collections import deque

from warpsmith.chat import Engine
from warpsmith.chat.template import ChatTemplate
from warpsmith.checkpoint import open_checkpoint
from warpsmith.engine.core import Stats, StepOutput


def rendered(tokenizer, messages, context=None, **variables):
    return ChatTemplate(tokenizer.templates, tokenizer.special_tokens).render(messages, variables, context)


def chat_ids(tokenizer, messages, **variables):
    """A conversation's prompt, tokenized in one piece and with no cache."""
    return tokenizer.start_chat(tokenizer.encode_rendered(rendered(tokenizer, messages, **variables)))


class ScriptedCore:
    """An `EngineCore` with no model. It answers every prompt with `script` and an end token, `stride` tokens a step.

    A NUL in the script separates texts that are tokenized apart, so a marker can be spelled in ordinary tokens.
    """

    def __init__(self, checkpoint, context, script="", stride=3):
        self.spec, self.context, self.script, self.stride = checkpoint.spec, context, script, stride
        self.prompts = []  # as text
        self._tokenizer, self._left = checkpoint.tokenizer, {}

    def add(self, *sequences):
        tokenizer = self._tokenizer
        for sequence in sequences:
            self.prompts.append(b"".join(tokenizer.token_bytes(token, True) for token in sequence.tokens).decode())
            tokens = [token for part in self.script.split("\0") for token in tokenizer.encode(part, special=False)]
            self._left[sequence] = deque([*tokens, min(self.spec.end_tokens)])

    def step(self):
        outputs = []
        for sequence, left in list(self._left.items()):
            start = len(sequence.tokens)
            while len(sequence.tokens) < start + self.stride and not sequence.finish_reason:
                sequence.append(left.popleft(), None)
            outputs.append(StepOutput(sequence, sequence.tokens[start:], None, sequence.finish_reason))
            if sequence.finish_reason:
                del self._left[sequence]
        return outputs

    def step_until(self, done):
        while not done():
            self.step()

    def abandon(self, *sequences):
        for sequence in sequences:
            self._left.pop(sequence, None)

    def stats(self):
        return Stats(len(self._left), 0, 0, 0)

    def warm_up(self):
        pass


def scripted(model, script="", context=2048):
    checkpoint = open_checkpoint(model)
    return Engine(ScriptedCore(checkpoint, context, script), checkpoint.tokenizer, checkpoint.sampling)


def script_the_commands(monkeypatch, model, script):
    """Whatever is loaded from now on answers with `script`. Returns its core."""
    core = scripted(model, script).core
    monkeypatch.setattr("warpsmith.chat.engine.assemble", lambda *arguments, **options: core)
    return core
