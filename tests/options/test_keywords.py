import pytest

from memest.keywords import as_keywords


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        (
            "--accumulate --batch 8 --checkpoint 'a.?' --no-inplace",
            'accumulate=True, batch=8, checkpoint="a.?", inplace=False',
        ),
        ("Leave out --mode train.", 'Leave out mode="train".'),
        ("It is a guess; --loss sets it.", "It is a guess; loss= sets it."),
        ("Pass --dim sequence=128, or --input 4x3.", 'Pass dims={"sequence": 128}, or inputs="4x3".'),
        ("--memory: no GPU works in 3 bytes", "memory=: no GPU works in 3 bytes"),
        ("Its --batch-size is 4.", "Its --batch-size is 4."),
        ("memest fit train.py -- --batch {batch}", "memest fit train.py -- --batch {batch}"),
    ],
)
def test_flags_become_keywords(flags, keywords):
    assert as_keywords(flags) == keywords
