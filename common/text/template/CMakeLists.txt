kvrelay_library(template
  SOURCES access.cc analyzer.cc builtins.cc chat_template.cc conversation.cc evaluator.cc
          expression_parser.cc format.cc functions.cc json_reader.cc lexer.cc list_filters.cc
          loop.cc methods.cc operators.cc parser.cc predicates.cc probes.cc runtime.cc source_map.cc
          strings.cc template.cc template_files.cc unicode.cc value.cc value_filters.cc
  DEPS kvrelay_base kvrelay_text PkgConfig::utf8proc)
