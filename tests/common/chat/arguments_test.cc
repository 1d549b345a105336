#include "common/chat/arguments.h"

#include <gtest/gtest.h>

#include "common/base/status.h"

namespace kvrelay::chat {
namespace {

// The JSON of a call whose one XML parameter, `a`, is written as `text`.
std::string ReadParameter(const char* schema, const char* text) {
  return ReadXmlArguments(Cat("<parameter=a>\n", text, "\n</parameter>"),
                          ParameterTypesOf({.parameters_json = schema}))
      .value_or("");
}

TEST(XmlArgumentsTest, AStringStaysAStringHoweverTheSchemaSaysThatItIsOne) {
  for (const char* schema :
       {R"({"properties": {"a": {"type": "string"}}})",
        R"({"$ref": "#/$defs/A", "$defs": {"A": {"properties": {"a": {"type": "string"}}}}})",
        R"({"allOf": [{"properties": {"a": {"type": "string"}}}]})",
        R"({"properties": {"b": {"type": "string"}, "a": {"$ref": "#/properties/b"}}})",
        R"({"additionalProperties": {"type": "string"}})",
        R"({"properties": {"a": {"enum": ["12", 13]}}})"}) {
    EXPECT_EQ(ReadParameter(schema, "12"), R"({"a": "12"})") << schema;
  }
  EXPECT_EQ(ReadParameter(R"({"$ref": "#"})", "12"), R"({"a": 12})");
}

TEST(XmlArgumentsTest, ListedStringsKeepTheirSpacesAndNullableAllowsNull) {
  EXPECT_EQ(ReadParameter(R"({"properties": {"a": {"enum": [" x"]}}})", " x"), R"({"a": " x"})");
  EXPECT_EQ(
      ReadParameter(R"({"properties": {"a": {"type": "boolean", "nullable": true}}})", "null"),
      R"({"a": null})");
}

}  // namespace
}  // namespace kvrelay::chat
