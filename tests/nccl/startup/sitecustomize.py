"""NCCL refuses two ranks on one GPU only if they are on one host, so each process claims its own."""

import os

os.environ["NCCL_HOSTID"] = f"process-{os.getpid()}"
