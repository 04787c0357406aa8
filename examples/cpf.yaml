# The paper's ablation of its filter: spwood train --preset paper --config examples/cpf.yaml
teacher:
  filter: cpf
