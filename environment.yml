# CPU only. For a GPU, run `python run.py` with any Python 3.11 or newer, conda's too; add --te for Transformer Engine.
name: precision-lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu>=2.11
  - numba
  - pandas
  - safetensors>=0.8
  - psutil
  - scipy
  - tqdm
  - plotly
  - anywidget
  - ipywidgets
  - jupyterlab
  - pip
  - pip:
      - -e .
