import sys

from tpu_compat.cli.main import main

sys.exit(main())
