"""Every comparison with a peer, on one loaded model."""

import continuation
import documents
import oracles
from harness import main

if __name__ == "__main__":
    main(continuation.measure, documents.measure, oracles.measure)
