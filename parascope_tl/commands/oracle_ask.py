"""`parascope-tl oracle ask`."""

import pandas as pd

from ..errors import ParascopeError, require_positive
from ..oracle.asking import Oracle, base_model_of
from ..oracle.questions import as_user_turn
from .common import load_scope, print_table
from .options import OracleAsk, UsingOracle


def run(options: OracleAsk) -> None:
    require_positive(last=options.last, samples=options.samples, max_tokens=options.max_tokens)
    if not options.text or not options.question or not all(map(str.strip, options.text)):
        raise ParascopeError("Give at least one --text and one --question that are not blank.")
    oracle = load_oracle(options)
    codec = oracle.target.codec
    inputs = [as_user_turn(codec, text) if options.chat else codec.encode(text) for text in options.text]
    end = -len(codec.user_ending) if options.chat else 0
    acts = oracle.target.capture(inputs, oracle.sites, at=list(range(end - options.last, end)))
    writing = {"max_tokens": options.max_tokens, "seed": options.seed}
    if options.candidates:
        table = oracle.probabilities(acts, options.question, options.candidates).reset_index(allow_duplicates=True)
    elif options.samples > 1:
        table = oracle.confidence(acts, options.question, options.samples, **writing).reset_index()
    else:
        table = oracle.ask_all(acts, options.question, **writing).drop(columns="sample")
    texts = pd.Series([options.text[row] for row in table.iloc[:, 0]], name="text").str[:40]
    print_table(pd.concat([texts, table.iloc[:, 1:]], axis="columns"))


def load_oracle(options: UsingOracle) -> Oracle:
    scope = load_scope(options, options.model or base_model_of(options.oracle))
    target = load_scope(options, options.target) if options.target else None
    return Oracle.load(scope, options.oracle, layers=options.layers, target=target, base_name=options.base_name)
