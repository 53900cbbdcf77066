// `activate` and `activate4` apply the activation that the constant ACTIVATION names.
#from "ops/activation/shaders/formulas.wgsl" import activation, helpers
{{ helpers() }}
{{ activation("activate", ACTIVATION) }}
