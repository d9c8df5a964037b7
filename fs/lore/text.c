#include "fs/lore/text.h"

#include "fs/lore/files.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char hex_digits[] = "0123456789abcdef";

void lore_error_set(struct lore_error *error, const char *format, ...)
{
    struct lore_error next; /* an argument may be the earlier message */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(next.text, sizeof next.text, format, arguments);
    va_end(arguments);
    *error = next;
}

static void replace_controls(char *text)
{
    for (unsigned char *at = (unsigned char *)text; *at; at++) {
        if (at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0)
            at[0] = at[1] = '?';
        else if (*at < 0x20 || *at == 0x7f)
            *at = '?';
    }
}

void lore_warn(const char *format, ...)
{
    char line[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    replace_controls(line);
    sigset_t mask;
    lore_hold_write_signals(&mask);
    fprintf(stderr, "spillfs: %s\n", line);
    lore_release_write_signals(&mask);
}

json_t *lore_text_to_json(const char *text)
{
    json_t *value = text ? json_string(text) : NULL;
    if (value || !text)
        return value;
    size_t length = strlen(text);
    char *hex = calloc(length + 1, 2);
    if (!hex)
        return NULL;
    for (size_t i = 0; i < length; i++) {
        hex[2 * i] = hex_digits[(unsigned char)text[i] >> 4];
        hex[2 * i + 1] = hex_digits[text[i] & 15];
    }
    value = json_pack("{ss}", "hex", hex);
    free(hex);
    return value;
}

char *lore_text_from_json(const json_t *value)
{
    if (json_is_string(value))
        return strdup(json_string_value(value));
    const char *hex = lore_string(value, "hex");
    size_t length = strlen(hex);
    if (!length || length % 2 || strspn(hex, hex_digits) != length)
        return NULL;
    char *text = calloc(length / 2 + 1, 1);
    for (size_t i = 0; text && i < length / 2; i++)
        text[i] = (char)((strchr(hex_digits, hex[2 * i]) - hex_digits) << 4 |
                         (strchr(hex_digits, hex[2 * i + 1]) - hex_digits));
    if (text && strlen(text) != length / 2) {
        free(text);
        return NULL;
    }
    return text;
}

bool lore_is_text(const json_t *value)
{
    char *text = lore_text_from_json(value);
    bool valid = text != NULL;
    free(text);
    return valid;
}

const char *lore_string(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

int64_t lore_integer(const json_t *object, const char *key)
{
    return json_integer_value(json_object_get(object, key));
}

bool lore_parse_number(const char *text, uint32_t *number)
{
    size_t length = strlen(text);
    if (!length || strspn(text, "0123456789") != length)
        return false;
    unsigned long long value = strtoull(text, NULL, 10);
    *number = (uint32_t)value;
    return value <= UINT32_MAX;
}
