#include "fs/lore/selector.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

enum {
    SHOWN_AROUND_FAULT = 40
};

struct parser {
    const char *text, *at;
    struct lore_error *error;
};

static int refuse(const struct parser *parser, const char *cause)
{
    size_t offset = (size_t)(parser->at - parser->text);
    size_t before = offset < SHOWN_AROUND_FAULT ? offset : SHOWN_AROUND_FAULT;
    size_t after = strnlen(parser->at, SHOWN_AROUND_FAULT);
    while ((parser->at[after] & 0xc0) == 0x80 && after > 0) /* never half a character */
        after--;
    return lore_fail(parser->error, -EINVAL, "bad selector at column %zu, '%s%.*s<HERE>%.*s%s': %s",
                     offset + 1, before < offset ? "..." : "", (int)before, parser->at - before,
                     (int)after, parser->at, parser->at[after] ? "..." : "", cause);
}

static bool accept_mark(struct parser *parser, char mark)
{
    parser->at += strspn(parser->at, " \t\r\n");
    if (*parser->at != mark)
        return false;
    parser->at += mark != '\0';
    return true;
}

static int parse_number(struct parser *parser, const char *expected, uint32_t *number)
{
    parser->at += strspn(parser->at, " \t\r\n");
    size_t digits = strspn(parser->at, "0123456789");
    if (!digits)
        return refuse(parser, expected);
    uint64_t value = 0;
    for (size_t i = 0; i < digits; i++) {
        value = value * 10 + (uint64_t)(parser->at[i] - '0');
        if (value > UINT32_MAX)
            return refuse(parser, "the number is too large; the most is 4294967295");
    }
    parser->at += digits;
    *number = (uint32_t)value;
    return 0;
}

/* One partition or range: 1 if it holds `partition`, 0 if not. */
static int parse_range(struct parser *parser, const char *expected, uint32_t partition)
{
    const char *start = parser->at + strspn(parser->at, " \t\r\n");
    uint32_t first, end;
    if (parse_number(parser, expected, &first))
        return -EINVAL;
    if (!accept_mark(parser, '-'))
        return first == partition;
    if (parse_number(parser, "expected the range's end, as in 3-5", &end))
        return -EINVAL;
    if (end <= first) {
        char cause[160];
        snprintf(cause, sizeof cause,
                 "the range %u-%u is empty, because a range leaves out its end; write %u-%llu",
                 first, end, end, first + 1ULL);
        parser->at = start;
        return refuse(parser, cause);
    }
    return first <= partition && partition < end;
}

static int parse_partitions(struct parser *parser, uint32_t partition)
{
    const char *expected = "expected a partition, a range or '*', as in 7[1 3-5]";
    bool selected = false;
    do {
        int holds = accept_mark(parser, '*') ? 1 : parse_range(parser, expected, partition);
        if (holds < 0)
            return holds;
        selected |= holds;
        expected = "expected ']' or another partition after a space, as in 7[1 3-5]";
    } while (!accept_mark(parser, ']'));
    return selected;
}

int lore_selector_match(const char *selector, uint32_t id, uint32_t partition,
                        struct lore_error *error)
{
    struct parser parser = {selector, selector, error};
    bool selected = false;
    do {
        uint32_t number;
        if (parse_number(&parser, "expected a LORE ID, as in '7[1 3-5], 9[*]'", &number))
            return -EINVAL;
        int holds = accept_mark(&parser, '[') ? parse_partitions(&parser, partition) : 1;
        if (holds < 0)
            return holds;
        selected |= holds && number == id;
    } while (accept_mark(&parser, ','));
    if (!accept_mark(&parser, '\0'))
        return refuse(&parser, "expected ',' before the next ID, as in '7[1 3-5], 9[*]'");
    return selected;
}
