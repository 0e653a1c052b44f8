"""MoELayer as a plain module in an ordinary PyTorch model: no launcher and no process group.

Run it with `python examples/moe_layer.py`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer

STEPS, WIDTH = 150, 32
CONFIG = TransformerConfig(
    num_layers=2,
    hidden_size=WIDTH,
    num_attention_heads=1,  # Required by the config, and unused here.
    activation_func=F.silu,
    gated_linear_unit=True,
    add_bias_linear=False,
    num_moe_experts=8,
    moe_ffn_hidden_size=64,
    moe_router_topk=2,
    moe_router_score_function="sigmoid",
    moe_router_enable_expert_bias=True,
    moe_aux_loss_coeff=0.01,
    init_method_std=0.1,
)


class Regressor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(MoELayer(CONFIG) for _ in range(CONFIG.num_layers))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            mixed, _ = layer(x)
            x = x + mixed
        return self.head(x).squeeze(-1)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)  # For the head and the data.
    model_parallel_cuda_manual_seed(0)  # For the MoE layers, which do not draw from torch's generator.
    model = Regressor().to(device)
    routers = [layer.router for layer in model.modules() if isinstance(layer, MoELayer)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in range(STEPS + 1):
        x = torch.randn(64, 4, WIDTH, device=device)  # [sequence, batch, hidden]
        loss = F.mse_loss(model(x), x[..., 0] * x[..., 1])
        optimizer.zero_grad()
        loss.backward()  # Also minimises the balancing loss.
        optimizer.step()
        for router in routers:
            router.end_step()  # Moves the expert bias.
        if step % 50 == 0:
            balance = routers[0].losses["load_balancing_loss"]
            print(f"step {step:3d}  balance {balance:.3f}  loss {loss.item():.4f}")


if __name__ == "__main__":
    main()
