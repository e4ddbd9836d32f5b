"""Several ms-swift runs in one `torchrun`. Takes a JSON list, with the arguments of each."""

import json
import sys

from swift.pipelines import rlhf_main

from tests.trainers.launches import allow_fsdp_on_cpu

allow_fsdp_on_cpu()
for arguments in json.loads(sys.argv[1]):
    rlhf_main(arguments)
