from pathlib import Path

from setuptools import find_packages, setup

# `adapters` is another project's name on PyPI, so the folder is installed inside `hvdrl`.
ADAPTERS = ["hvdrl.adapters", *(f"hvdrl.adapters.{name}" for name in find_packages("adapters"))]

setup(
    name="hvdrl",
    version="0.2.0",
    description="Run existing PyTorch reinforcement-learning code on many GPUs or cores",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=[*find_packages(include=["hvdrl", "hvdrl.*"]), *ADAPTERS, "hvdrl.benchmarks"],
    package_dir={"hvdrl": "hvdrl", "hvdrl.adapters": "adapters", "hvdrl.benchmarks": "benchmarks"},
    package_data={"hvdrl": ["py.typed"]},
    # Horovod is absent on purpose: it compiles only with the patches of `hvdrl install-horovod`.
    install_requires=[
        "click>=8.1",
        "cloudpickle",
        "matplotlib>=3.7",
        "mlflow>=3.1",
        "mpi4py>=4.0",
        "numpy>=1.25",
        "packaging",
        "psutil",
        "scipy>=1.11",
        "tabulate>=0.9",
        "threadpoolctl",
        "torch>=2.6",
    ],
    extras_require={
        "d3rlpy": ["d3rlpy>=2.6,<2.9"],
        "lightning": ["lightning>=2.4,<2.7"],
        "optuna": ["optuna>=4.0,<5.2"],
        "rllib": ["ray[rllib]>=2.61,<2.62"],
        "sb3": ["stable-baselines3>=2.7,<2.10", "sb3-contrib>=2.7,<2.10"],
        "tianshou": ["tianshou>=2.1,<2.2"],
        "torchrl": ["torchrl>=0.15,<0.16"],
        "bench": ["box2d", "imageio", "mujoco", "pygame"],
        "dev": [
            "build",
            "hydra-core",
            "import-linter",
            "ipykernel",
            "minari[hdf5]",
            "mypy",
            "opencv-python-headless",
            "pexpect",
            "pyarrow",
            "pygame",
            "pytest",
            "rl_zoo3",
            "ruff",
            "safetensors",
            "tensorboard",
            "types-tabulate",
            "tyro",
            "wandb",
        ],
    },
    entry_points={
        "console_scripts": ["hvdrl = hvdrl.cli:main"],
        "hvdrl.adapters": [
            "d3rlpy = hvdrl.adapters.d3rlpy:D3rlpyAdapter",
            "ding = hvdrl.adapters.ding:DingAdapter",
            "lightning = hvdrl.adapters.lightning:LightningAdapter",
            "lzero = hvdrl.adapters.lightzero:LightZeroAdapter",
            "optuna = hvdrl.adapters.optuna:OptunaAdapter",
            "pytorch_lightning = hvdrl.adapters.lightning:PytorchLightningAdapter",
            "ray = hvdrl.adapters.rllib:RllibAdapter",
            "stable_baselines3 = hvdrl.adapters.sb3:Sb3Adapter",
            "tianshou = hvdrl.adapters.tianshou:TianshouAdapter",
            "torchrl = hvdrl.adapters.torchrl:TorchRLAdapter",
        ],
    },
)
