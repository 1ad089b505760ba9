class Runner:
    def __init__(self, always_compile=False):
        self.always_compile = always_compile

    def __call__(self, f, y, depth, remaining):
        import torch

        with torch.no_grad():
            return f(y, depth)
