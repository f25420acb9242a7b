"""`python -m lora_graph` is `lora-graph`."""

import sys

from lora_graph.cli import main

sys.exit(main())
