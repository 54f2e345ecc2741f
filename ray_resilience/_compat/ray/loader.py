"""The class of what Ray's ``prepare_data_loader`` returns."""

from ray.train.torch.train_loop_utils import _WrappedDataLoader as Wrapper

__all__ = ["Wrapper"]
