import pytest

import tilewright as tw


@pytest.mark.parametrize(
    ("method", "setting"),
    [
        ("RowwiseAdam", {"betas": (0.9, 0.99)}),
        ("RowwiseAdagrad", {"weight_decay": 0.1}),
        ("SparseAdamW", {"beta2": 0.9}),
        ("SparseAdamW", {"maximize": True}),
        ("RowwiseAdagrad", {"lr_decay": 0.1}),
    ],
)
def test_another_optimizers_setting_is_refused(method, setting):
    with pytest.raises(ValueError, match=f"{method} has no setting '{next(iter(setting))}'"):
        getattr(tw.optim, method)([{"params": [tw.nn.SparseEmbedding(2, 2)], **setting}])
