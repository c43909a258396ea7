import sys

from afd_runtime.fetch.prefetch import main

sys.exit(main())
