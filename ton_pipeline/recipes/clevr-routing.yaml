# The routed objective against the all-thoughts control, on clevr-cpu's settings with a larger test split and
# smaller images.
parts:
  cpu:
    extends: clevr-cpu
    image: {max_pixels: 65536}  # 256 px
    dataset: {fractions: {validation: 0.1, test: 0.45}, limit: {test: 500}}
    evaluate: {checkpoints: [grpo]}
    report: {baseline: all-thoughts}
    arms:
      routed: {grpo: {think_price: 0.1}, choice: {}}
      all-thoughts: {corpus: {dropout: 0}, evaluate: {modes: [auto]}}
