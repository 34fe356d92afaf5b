"""Which of its layers an oracle's answers depend on."""

import numpy as np
import pandas as pd

from .asking import Oracle
from .candidates import YES_NO
from .exam import Exam
from .prompt import Query
from .vectors import TargetVectors


def layer_reliance(oracle: Oracle, exam: Exam, vectors: TargetVectors) -> pd.DataFrame:
    """For each text and layer, how far the right answer's probability falls when that layer's slots get the next
    text's vectors. An empty slot would be something that the oracle has never seen."""
    asked, layers = exam.questions(1), oracle.layers
    vectors.fill(own for _, own in asked)
    held = [vectors.of(own, layers) for _, own in asked]
    queries = []
    for index, question in asked:
        for swapped in (None, *range(len(layers))):
            own = held[index].clone()
            if swapped is not None:
                own[swapped] = held[(index + 1) % len(held)][swapped]
            queries.append(Query(own, layers, oracle.config.yes_no_instruction + question.text, (index, swapped)))
    p_yes = oracle.score(queries, YES_NO)[:, 0].unflatten(0, (len(asked), -1)).numpy()
    right = np.where([[entry.is_yes] for entry in exam.entries], p_yes, 1 - p_yes)
    drops = pd.DataFrame(right[:, :1] - right[:, 1:], columns=list(layers)).rename_axis("entry").reset_index()
    return drops.melt("entry", var_name="layer", value_name="drop").assign(task=exam.task.name)
