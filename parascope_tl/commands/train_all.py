"""`parascope-tl train`."""

from ..decoders import trained
from ..errors import require_positive
from ..files.folders import exclusive
from ..oracle.questions import Drill, training_questions
from ..oracle.sources import BUILTIN, load_instructions, load_tasks
from ..oracle.trainer import Training
from ..oracle.training import train_oracle, usual_rate
from .common import load_scope
from .corpus import corpus_sources
from .options import TrainAll
from .stages import train_decoders

_WINDOW = 8


def run(options: TrainAll) -> None:
    require_positive(question_texts=options.question_texts)
    with exclusive(folder := options.out):
        sources = corpus_sources(options, folder / trained.CORPUS)
        scope = load_scope(options, options.model, options.boundary)
        corpus = train_decoders(options, scope, sources, folder).corpus
        if not scope.tokenizer.chat_template:
            print("This model has no chat template, so it gets no oracle for questions.")
            return
        print("Oracle for questions")
        # The model's own writing is more varied than the generated passages.
        passages = [own.text for own in corpus.take("train", -(-options.question_texts // 2), []).documents.values()]
        instructions = load_instructions(BUILTIN, options.question_texts) if scope.codec.takes_system_prompt else []
        questions = training_questions(
            scope.codec,
            load_tasks(),
            passages,
            instructions,
            texts=options.question_texts,
            drill=Drill(window=_WINDOW),
            seed=options.seed,
        )
        training = Training(rate=usual_rate(len(questions)), seed=options.seed)
        train_oracle(scope, questions, folder / trained.ORACLE, layers=min(6, scope.n_layers), training=training)
    print(f"Done. Open it with pt.Trained({str(folder)!r}), or give it to a command as --trained.")
