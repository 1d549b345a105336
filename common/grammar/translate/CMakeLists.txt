# What the program kvrelay-grammar does before it hands a grammar to xgrammar.
kvrelay_library(grammar_translate DEPS kvrelay_base xgrammar)
target_compile_options(kvrelay_grammar_translate PRIVATE -Og)
