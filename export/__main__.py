"""`python -m lora_graph.export` is `lora-graph export`."""

import sys

from lora_graph.cli import main

sys.argv.insert(1, "export")
sys.exit(main())
