import shlex

import pytest

from memest.running.secrets import mask, mask_arguments, secrets_in_arguments, secrets_in_variables


@pytest.mark.parametrize(
    "arguments",
    [
        "--api-key {}",
        "--apiKey {} --lr 0.1",
        "-token {}",
        "--hub_token={}",
        "--hftoken {}",
        "--wandb-key {}",
        "--aws-secret-access-key {}",
        "--db-password-prod {}",
        "logger.password={}",
        "++logger.comet.api_key={}",
        "LOGGER.PASSWORD {}",
        "--env WANDB_API_KEY={}",
        "--env=HF_TOKEN={}",
        "--db postgresql://me:{}@db.example.org:5432/runs",
        "--db=redis://:{}@localhost",
        "--data 'https://example.org/set.tar?sv=1&sig={}&se=2'",
        "--db 'host=db user=me password={} port=1'",
        """--config '{{"lr": 0.1, "api_key": "{}"}}'""",
        "--header 'Authorization: Bearer {}'",
    ],
)
def test_a_secret_among_the_arguments_is_masked_and_nothing_else(arguments):
    given = shlex.split(arguments.format("hunter2"))
    assert mask_arguments(given) == tuple(shlex.split(arguments.format("***")))
    assert secrets_in_arguments(given) == {"hunter2"}


@pytest.mark.parametrize("password", ["p@ss/w:rd", "123456x", "ü%40"])
def test_a_password_in_a_url_may_hold_any_sign(password):
    assert mask_arguments([f"mysql://me:{password}@db/runs"]) == ("mysql://me:***@db/runs",)


def test_ordinary_arguments_stay():
    arguments = shlex.split(
        "--max-new-tokens 64 --tokenizer gpt2 --pad-token <pad> --eos_token=</s> --label-key label --sort_key=length "
        "--token-file token.txt --password_path=a/b --use-auth-token --lr 0.1 --hf-token None --monkey 3 --keys a "
        "--num-pass 2 --url http://example.org:8080/a@b --repo git@example.org:me/x --model org/name@main key.py x"
    )
    assert mask_arguments(arguments) == tuple(arguments)


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ('wandb.login(key="{}")', "0123456789abcdef0123"),
        ("os.environ['HF_TOKEN'] = '{}'", "short"),
        ("Namespace(api_key='{}', lr=0.1)", "two words"),
        ("  password: {}", "hunter2"),
        ("error: unrecognized arguments: --token {}", "hunter2"),
        ("['train.py', '--wandb-key', '{}']", "hunter2"),
        ("login('{}')", "hf_" + "aB" * 17),
        ("401 for https://{}@example.org/repo", "a" * 20),
        ("POST https://hooks.slack.com/{} failed", "services/T0/B0/abcdef"),
    ],
)
def test_a_secret_in_code_or_output_is_known_by_its_name_or_form(text, secret):
    assert mask(text.format(secret)) == text.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "key = self.k_proj(hidden_states)",
        "token = logits[:, -1].argmax(-1)",
        "out = attention(query=q, key=k1, value=v)",
        "best = max(runs, key=len)",
        "KeyError: 'label'",
        'File "/home/me/secrets.py", line 3; secrets.py:3',
        "api_key = read_key(path)",
        "tokenizer.pad_token = '[PAD]'",
    ],
)
def test_ordinary_code_stays(text):
    assert mask(text) == text


def test_a_known_value_is_masked_wherever_it_stands_even_when_cut_short():
    known = secrets_in_variables({"WANDB_API_KEY": "abc123def456ghi789", "PWD": "/", "DB": "x://me:my-password@db"})
    assert known == {"abc123def456ghi789", "my-password"}
    assert mask("abc123def456ghi789 and my-password, or abc123def456gh", known) == "*** and ***, or ***"
