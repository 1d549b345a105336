kvrelay_library(text
  SOURCES chat_tokenizer.cc detokenizer.cc sourced_text.cc stop_matcher.cc tokenizer.cc utf8.cc
          pipeline/added_tokens.cc pipeline/bpe.cc pipeline/byte_alphabet.cc pipeline/encoding.cc
          pipeline/normalizer.cc pipeline/parts.cc pipeline/pattern.cc pipeline/pattern_syntax.cc
          pipeline/pre_tokenizer.cc pipeline/read_added_tokens.cc pipeline/read_steps.cc
          pipeline/token_decoder.cc pipeline/unicode.cc pipeline/vocab_and_merges.cc
  DEPS kvrelay_base)
target_link_libraries(kvrelay_text PRIVATE absl::flat_hash_map PkgConfig::pcre2 PkgConfig::utf8proc)

add_subdirectory(template)
