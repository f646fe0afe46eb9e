# A small causal transformer over tokens.
_target_: gacli.models.transformer.build
