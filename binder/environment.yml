name: precision-lab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu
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
  - voila
  - pip
