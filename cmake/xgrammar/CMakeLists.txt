# The target `xgrammar`, from the source archive whose version and SHA-256 are in pin.txt. The
# archive's own CMake files force -Werror and link-time optimisation.

file(STRINGS pin.txt pin)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pin.txt)
string(REGEX MATCH "^[^ ]+" version "${pin}")

set(KVRELAY_XGRAMMAR_DIR "" CACHE PATH "xgrammar's unpacked source, if not the scripts' copy")
if(KVRELAY_XGRAMMAR_DIR)
  set(root ${KVRELAY_XGRAMMAR_DIR})
elseif(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
  set(root $ENV{XDG_CACHE_HOME}/kvrelay/xgrammar-${version})
else()
  set(root $ENV{HOME}/.cache/kvrelay/xgrammar-${version})
endif()
if(NOT EXISTS ${root}/include/xgrammar/xgrammar.h)
  message(FATAL_ERROR "The source of xgrammar ${version} is not in ${root}. Run scripts/build, "
          "which fetches it, or unpack PyPI's xgrammar-${version}.tar.gz and name the folder in "
          "-DKVRELAY_XGRAMMAR_DIR.")
endif()

# Every preset compiles it with the same command lines, without sanitizers, so that ccache serves
# all but the first.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "" COMPILE_DEFINITIONS "")
string(TOUPPER ${CMAKE_BUILD_TYPE} config)
set(CMAKE_CXX_FLAGS_${config} "-DNDEBUG -w")
set(CMAKE_CXX_STANDARD 17)

include(ShareAutomaton.cmake)
file(GLOB rest ${root}/cpp/*.cc ${root}/cpp/converter_ext/*.cc ${root}/cpp/support/*.cc)

# Compiles the named files of cpp/ as one unit, with the flag `optimisation`.
function(xgrammar_unit name optimisation)
  list(TRANSFORM ARGN REPLACE ".+" "${root}/cpp/\\0.cc" OUTPUT_VARIABLE sources)
  list(REMOVE_ITEM rest ${sources})
  list(TRANSFORM sources REPLACE ".+" "#include \"\\0\"\n")
  string(JOIN "" text ${sources})
  string(REPLACE ${root}/cpp/fsm.cc shared_fsm.cc text "${text}")
  set(unit ${CMAKE_CURRENT_BINARY_DIR}/${name}.cc)
  file(CONFIGURE OUTPUT ${unit} CONTENT "${text}")
  set_source_files_properties(${unit} PROPERTIES COMPILE_OPTIONS ${optimisation})
  set(units ${units} ${unit} PARENT_SCOPE)
  set(rest ${rest} PARENT_SCOPE)
endfunction()

# Masks and the tables behind them take nearly all the time. Reading a constraint takes little.
xgrammar_unit(masks -O2 earley_parser grammar_matcher grammar_compiler)
xgrammar_unit(tables -O1 compiled_grammar tokenizer_info)
xgrammar_unit(automata -Og fsm fsm_builder grammar_functor suffix_automata)
xgrammar_unit(readers -O0 config grammar grammar_builder grammar_parser grammar_printer
              regex_converter structural_tag support/logging support/recursion_guard testing)
xgrammar_unit(converters -O0 json_schema_converter converter_ext/cohere converter_ext/deepseek
              converter_ext/gemma converter_ext/glm converter_ext/kimi_k3 converter_ext/minimax
              converter_ext/qwen)
xgrammar_unit(others -O0 lark_converter converter_ext/minimax_m3)
set_property(SOURCE ${CMAKE_CURRENT_BINARY_DIR}/automata.cc PROPERTY INCLUDE_DIRECTORIES ${root}/cpp)

add_library(xgrammar STATIC ${units} ${rest} logging.cc)
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_ENABLE_CPPTRACE=0 XGRAMMAR_LOG_CUSTOMIZE=1)
target_include_directories(xgrammar SYSTEM PUBLIC ${root}/include ${root}/3rdparty/dlpack/include)
target_include_directories(xgrammar SYSTEM PRIVATE ${root}/3rdparty/picojson)

# The programs link all this statically, so their package carries its licences.
file(READ ${PROJECT_SOURCE_DIR}/LICENSE ours)
file(READ ${root}/NOTICE notice)
file(READ ${root}/LICENSE apache)
file(READ ${root}/3rdparty/picojson/picojson.h picojson LIMIT 4096)
string(FIND "${picojson}" "*/" end)
string(SUBSTRING "${picojson}" 0 ${end} picojson)
file(WRITE ${PROJECT_BINARY_DIR}/copyright
     "${ours}\n\nThe workers contain xgrammar ${version}, with a change to its "
     "serialisation, and DLPack's header (Copyright (c) 2017 "
     "by Contributors), under the Apache License 2.0:\n\n${notice}\n${apache}\n\n"
     "They also contain picojson:\n\n${picojson}*/\n")
