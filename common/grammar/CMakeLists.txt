add_subdirectory(translate)

# The workers run this program for each grammar, so that they can bound its time and its memory.
kvrelay_program(kvrelay-grammar SOURCES compile_main.cc DEPS kvrelay_grammar_translate)

if(KVRELAY_SANITIZE)
  target_compile_definitions(kvrelay-grammar PRIVATE KVRELAY_SANITIZED)
endif()

kvrelay_library(grammar DEPS kvrelay_base kvrelay_text)
target_link_libraries(kvrelay_grammar PRIVATE xgrammar)
add_dependencies(kvrelay_grammar kvrelay-grammar)
