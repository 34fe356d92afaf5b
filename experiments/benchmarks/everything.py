"""Every comparison with a peer, on one loaded model."""

import continuation
import documents
import hooks
import oracles
import patching_grid
import readers
from harness import main

if __name__ == "__main__":
    main(*(script.measure for script in (continuation, hooks, readers, patching_grid, documents, oracles)))
