# The choice against the all-thoughts control, on clevr-cpu's settings with a larger test split and
# smaller images.
parts:
  cpu:
    extends: clevr-cpu
    image: {max_pixels: 65536}  # 256 px
    dataset: {fractions: {validation: 0.15, test: 0.45}, limit: {validation: 160, test: 500}}
    grpo: null
    evaluate: {checkpoints: [choice]}
    arms:
      routed: {choice: {}}
      all-thoughts: {corpus: {dropout: 0}, evaluate: {modes: [auto]}}
