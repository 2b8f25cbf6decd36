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
