"""The four workloads. Each function sets one up, and returns a function that runs one round."""

import torch


def launch(count=10_000):
    x = torch.zeros(256, device="cuda")

    def run():
        for _ in range(count):
            x.add_(1)

    return run


def resnet(steps=5):
    import torchvision

    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    images = torch.randn(32, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (32,), device="cuda")

    def run():
        for _ in range(steps):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()

    return run


def gpt(tokens=16):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).cuda().eval()
    prompt = torch.randint(50_000, (1, 8), device="cuda")
    mask = torch.ones_like(prompt)

    def run():
        model.generate(
            prompt, attention_mask=mask, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0
        )

    return run


def gemm(count=300):
    a, b = (torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16) for _ in range(2))

    def run():
        for _ in range(count):
            a @ b

    return run
