"""A weight sync's two ends, in one process."""

import torch

from rollout.weights.layout import SentChecksums
from rollout.weights.transport import WeightSender, drain


def send_through_buckets(model, engine, bucket_bytes):
    """Returns the sender's checksums."""
    sender, sent = WeightSender(bucket_bytes, torch.device("cpu")), SentChecksums(engine.layout)
    buckets, update = sender.handle.open(engine.device), engine.begin_update()
    for pieces in sender.fill(sent.passing(model.named_parameters()), engine.dtype):
        drain(buckets, pieces, update)
    update.commit()
    return sent.result()
