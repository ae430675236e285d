"""Nothing that we write or show holds what may be a secret. The secrets here are made up."""

import base64
import gzip
import random
import re

import pytest

import gpuprof_ext as gp
from gpuprof_ext.memory.places import for_report
from gpuprof_ext.model.errors import GpuprofError
from gpuprof_ext.model.source.secrets import mask
from gpuprof_ext.view.document.cells import file_name, printable
from tests.support.synthetic import US, Builder, line

SECRET = "hunter2"
HIDING = [
    'load(name, token="@")',
    "api_key = '@'",
    'HF_TOKEN: Optional[str] = "@"',
    'self.apiKey = r"@"',
    'f(key=b"@")',
    'config = {"user": "me", "password": "@"}',
    'os.environ["WANDB_API_KEY"] = "@"',
    'os.environ.setdefault("HF_TOKEN", "@")',
    'token = os.getenv("HF_TOKEN", "@")',
    'token = given or "@"',
    'token = "ab" + "@"',
    'password, user = "@", "me"',
    'user, password = "me", "@"',
    '(user, token) = ("me", "@")',
    'get(url, auth=("me", "@"))',
    'get(url, auth=HTTPBasicAuth("me", "@"))',
    'get(url, headers={"Authorization": "Bearer @"})',
    'get(url, headers={"X-Api-Key": f"{prefix}@"})',
    'header = "Authorization: Basic @"',
    'header = f"Bearer @"',
    'login("@")',
    'if password == "@": pass',
    'def f(secret="@"): pass',
    'token = (\n    "@"\n)',
    'token = \\\n    "@"',
    'credentials = """\n@\n"""',
    'text = """\npassword: @\n"""',
    'text = \'{"token": "@"}\'',
    'text = "{\\"token\\": \\"@\\"}"',
    'text = """-----BEGIN PRIVATE KEY-----\n@\n-----END PRIVATE KEY-----"""',
    'f(token="@',
    "f()  # token=@",
    "f()  # the password is @",
    '# os.environ["HF_TOKEN"] = "@"',
    "# !wandb login @",
    'connect("host=db password=@")',
    'read("postgres://me:@@db/table")',
    'read("s3://id:a/@@bucket/file")',
    'read("https://@@example.org/repo")',
    'read("https://example.org/a?X-Amz-Signature=@&b=1")',
    'run(["tool", "--key", "@"])',
    'run("tool --api-key @", shell=True)',
    'os.system("wandb login @")',
    'subprocess.run("mysql -p@ db", shell=True)',
    'subprocess.run(["curl", "-u", "me:@"])',
    'check_output(["tool", "@"], text=True)',
    'f(sshkey="@")',
    'config["key"] = "@"',
    'f("x9$kL2#@mQ8!vR4&nT6%wY1*cD7^")',
    "!tool login @",
    "  !!tool @",
    "!KEY=@ tool",
    "!tool \\\n  @",
    "x = !tool @",
    "%env ANY=@",
    "x = %sx tool @",
    "%pip install -i @ package",
    "%gputrace -q %run train.py @",
    '%time f(token="@")',
    "%%bash\ntool\n@",
    "%%gputrace\n%%script sh\n@",
    "%%!\ntool\n@",
    "get_ipython().run_line_magic('time', 'f(token=\"@\")')",
    "get_ipython().system('tool @')",
    "get_ipython().run_line_magic('env', 'ANY=@')",
]
ORDINARY = [
    'rows.sort(key=lambda row: row["loss"] or "z")',
    'rows.sort(key="name")',
    'table[key] = "cuda"',
    'f(num_tokens=5, token_type="word", key_file="a.pem", label_key="y")',
    'ids = tokenizer("a text", return_tensors="pt")',
    "model.generate(ids, max_new_tokens=16, pad_token_id=50256)",
    "keys = k.view(batch, -1, 4096)",
    'key = rearrange(key, "b h n d -> b n (h d)").to("cuda")',
    'token = torch.zeros(1024, device="cuda")',
    'token = os.environ["HF_TOKEN"]',
    'token = os.getenv("HF_TOKEN")',
    'load(token=token, device="cuda")',
    'tokenizer.pad_token = "[PAD]"',
    'modules = ["query", "key", "value"]',
    'if key == "labels": x = x % 3',
    'author = "me"',
    'forward_pass(x, "train")',
    'print(f"token: {token}")  # it works!',
    "x = (a\n     %b\n     != c)",
    'load("meta-llama/Meta-Llama-3.1-8B-Instruct", "stabilityai/stable-diffusion-xl-base-1.0")',
    'load("Qwen/Qwen2.5-VL-7B-Instruct-AWQ", "Qwen2VLForConditionalGeneration", "GPTNeoXForCausalLM")',
    'open("/data/imagenet/train/n01440764/ILSVRC2012_val_00000293.JPEG")',
    'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"',
    'read("https://example.org:8080/models/a.bin", "hf://datasets/me/set@main")',
    "%%gputrace --duration 500ms\n%time step()",
    "get_ipython().run_line_magic('time', 'step(x)')",
]


def filled(template):
    """The last @ of a URL is its own."""
    return template.replace("@", SECRET, 1)


@pytest.mark.parametrize("source", [filled(template) for template in HIDING])
def test_secrets_are_masked_and_lines_stay(source):
    masked = mask(f"{source}\n")
    assert SECRET not in masked
    assert masked.count("\n") == source.count("\n") + 1
    assert mask(masked) == masked


@pytest.mark.parametrize("source", ORDINARY)
def test_ordinary_code_stays(source):
    assert mask(source) == source


def test_only_the_secret_goes():
    source = 'load("gpt2", token="abc", device="cuda")\n!tool a b\nx = "y"'
    assert mask(source) == 'load("gpt2", token="***", device="cuda")\n!tool ***\nx = "y"'


@pytest.mark.parametrize(
    "encode", [base64.b64encode, base64.urlsafe_b64encode, base64.b32encode, base64.b16encode]
)
def test_long_unbroken_literals(encode):
    chance = random.Random(0)
    for _ in range(300):
        key = encode(chance.randbytes(30)).decode()
        masked = mask(f'f("{key}")')
        assert not any(key[at : at + 12] in masked for at in range(len(key) - 11))


def test_a_hash_in_a_path_leaves_the_rest():
    assert mask(f'"/cache/snapshots/{"3f9a" * 10}/model.bin"') == '"/cache/snapshots/***/model.bin"'


@pytest.mark.parametrize(
    "unit", ["(", "#", '"', "\\", "a", "://", "a ", "sk-", "@:", "!\n", "PRIVATE KEY-----"]
)
def test_huge_lines_are_no_trouble(unit):
    for opening in ("", 'x = "'):
        assert SECRET not in mask(f'token = "{SECRET}"; {opening}{unit * 50_000}')


def unpacked(page):
    packets = re.findall(r'data-message="(\w+)">([^<]*)<', page)
    parts = [(kind, gzip.decompress(base64.b64decode(data))) for kind, data in packets]
    return page.encode() + b"".join(
        gzip.decompress(data) if kind == "export" else data for kind, data in parts
    )


def test_nothing_of_a_traced_cell_holds_them(shell, gpu, tmp_path, capsys):
    shell.user_ns |= {"launch": lambda **_: gpu.launch(), "gp": gp}
    cell = (
        f'%%gputrace -o t\n!true --key {SECRET}\nlaunch(token="{SECRET}")\n'
        f'launch(password=\n"{SECRET}" + str(launch()))\n'
        f'with gp.annotate("s3://me:{SECRET}@bucket"): launch()'
    )
    shell.run_cell(cell, store_history=True).raise_error()
    trace = shell.user_ns["t"]
    trace.save(tmp_path / "a.json")
    trace.save(tmp_path / "a.html")
    shown = capsys.readouterr().out
    assert 'launch(token="***")' in shown
    assert SECRET not in f"{shown}{trace.lines()}{trace.ranges()}{gp.compare(trace, trace).lines}"
    assert SECRET not in (tmp_path / "a.json").read_text()
    assert SECRET.encode() not in unpacked((tmp_path / "a.html").read_text())


def test_an_export_that_holds_one_is_masked_on_reading(tmp_path):
    trace, path = Builder(), tmp_path / "old.json"
    trace.kernel("k", 10 * US, US, launch=0, stack=line(1, f'f(token="{SECRET}")'))
    gp.Trace(trace.events()).save(path)
    assert SECRET not in path.read_text()
    path.write_text(path.read_text().replace("***", SECRET))
    assert gp.load(path).lines()[0].source == 'f(token="***")'


def test_the_line_of_a_memory_peak(tmp_path):
    (script := tmp_path / "script.py").write_text(f'f(token=\n  "{SECRET}")\n')
    assert for_report((str(script), 2, "f")).source == '"***")'


def test_urls_in_messages():
    url = f"s3://me:{SECRET}@bucket/a.json?sig={SECRET}"
    assert printable(f"Saved {url}") == "Saved s3://***@bucket/a.json?***"
    assert str(GpuprofError(f"Cannot read {url}: no.")) == "Cannot read s3://***@bucket/a.json?***: no."
    assert file_name(f"ftp://me:{SECRET}@host") == "***@host"
