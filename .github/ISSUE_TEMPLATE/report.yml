name: Report
description: Something went wrong, or you ran mlx_ops on a Mac
body:
  - type: textarea
    id: what
    attributes:
      label: What happened?
      description: Give the command or the code, what you expected, and any warning or error.
    validations:
      required: true
  - type: textarea
    id: self-check
    attributes:
      label: The output of the self-check
      description: Run `python -m mlx_ops`. It names your device and versions, and checks every kernel.
      render: text
    validations:
      required: true
  - type: textarea
    id: compare
    attributes:
      label: The output of compare
      description: If you use a model, run `python -m mlx_ops.lm compare --model MODEL`.
      render: text
