/* Messages, and users' text in JSON. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

/* One line for the user: the cause and the way out. */
struct lore_error {
    char text[2048];
};

/* Fills `error` and yields `code`. */
#define lore_fail(error, code, ...) (lore_error_set((error), __VA_ARGS__), (code))
void lore_error_set(struct lore_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* One line on stderr, with control characters replaced. */
void lore_warn(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Names and arguments need not be UTF-8, which JSON must be: those become {"hex": "..."}. */
json_t *lore_text_to_json(const char *text);
/* A new string, or NULL if `value` is neither form. */
char *lore_text_from_json(const json_t *value);
bool lore_is_text(const json_t *value);

/* A member of an object; "" or 0 if it is missing or of another type. */
const char *lore_string(const json_t *object, const char *key);
int64_t lore_integer(const json_t *object, const char *key);

/* Decimal digits only, up to UINT32_MAX. */
bool lore_parse_number(const char *text, uint32_t *number);
