"""The sampling flags of `run`, `serve` and `batch`, and the defaults under them."""

from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

if TYPE_CHECKING:
    from warpsmith.chat import Engine

_RAW_PROMPT_TOKENS = 256  # a model that continues a text seldom stops by itself


def _flag(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Sampling (the defaults are the checkpoint's)")


MaxTokens = Annotated[
    int | None, typer.Option(help=f"The longest answer. Default: no limit; {_RAW_PROMPT_TOKENS} to continue a text.")
]
Temperature = Annotated[float | None, _flag("0 takes the likeliest token.")]
TopK = Annotated[int | None, _flag("Keep this many of the likeliest tokens; 0 keeps all.")]
TopP = Annotated[float | None, _flag("Keep the likeliest tokens up to this probability.")]
MinP = Annotated[float | None, _flag("Keep tokens at least this likely relative to the top.")]
RepetitionPenalty = Annotated[float | None, _flag("Above 1, discourages repeated tokens.")]
PresencePenalty = Annotated[float | None, _flag("Above 0, discourages the tokens that the answer has used.")]
Seed = Annotated[int | None, _flag("Makes sampling repeatable.")]


def given_to(command: typer.Context) -> dict[str, Any]:
    """The command's flags that are options of a request and were given, checked."""
    from warpsmith.engine.request import Options, check_options

    given = {
        name: value for name, value in command.params.items() if name in Options.__annotations__ and value is not None
    }
    check_options(cast(Options, given))
    return given


def with_defaults(engine: "Engine", given: dict[str, Any], *, to_the_end: bool) -> Any:
    options: dict[str, Any] = {"max_tokens": None if to_the_end else _RAW_PROMPT_TOKENS, **engine.checkpoint_sampling}
    if given.keys() & {"top_k", "top_p", "min_p"} and not options.get("temperature"):
        options["temperature"] = 1  # a filter would do nothing to a checkpoint that asks for greedy
    return options | given
