#include "gpu/ops/agg/explain.h"

#include <stdio.h>
#include <stdlib.h>

const char *agg_mode_name(struct agg_stage stage)
{
    if (stage.from_state)
        return stage.to_state ? "merge" : "final";
    return stage.to_state ? "partial" : "complete";
}

/* A name stays on its line, and cannot steer a terminal. */
static void print_text(FILE *out, const char *text)
{
    for (; *text; text++)
        fputc((unsigned char)*text < ' ' || *text == '\x7f' ? '?' : *text, out);
}

static void print_field(FILE *out, const struct ArrowSchema *field, bool first)
{
    fputs(first ? "" : ", ", out);
    print_text(out, field->name ?: "");
    fputs(": ", out);
    print_text(out, arrow_type_name(field).text);
}

static void print_outputs(FILE *out, const char *title, const struct agg_plan *plan, int32_t first,
                          int32_t end)
{
    fprintf(out, " %s=[", title);
    for (int32_t i = first; i < end; i++)
        print_field(out, plan->schema.children[i], i == first);
    fputc(']', out);
}

static void print_scan(FILE *out, const struct agg_plan *plan, const struct ArrowSchema *input)
{
    bool first = true;
    fputs("+- Scan [loreId=0] columns=[", out);
    for (int64_t position = 0; position < input->n_children; position++) {
        bool used = false;
        for (int32_t i = 0; i < plan->field_count; i++)
            used |= plan->fields[i].position == position;
        if (used)
            print_field(out, input->children[position], first);
        first &= !used;
    }
    fputs("]\n", out);
}

char *agg_explain(struct agg_plan *const plans[2], const struct ArrowSchema *input)
{
    const struct agg_plan *first = plans[0], *last = plans[1] ?: plans[0];
    struct agg_stage stage = last->stage;
    char *text = NULL;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    if (!out)
        return NULL;

    stage.from_state = first->stage.from_state;
    fprintf(out, "HashAggregate [loreId=1] mode=%s", agg_mode_name(stage));
    print_outputs(out, "keys", last, 0, last->group_keys);
    print_outputs(out, stage.to_state ? "states" : "results", last, last->group_keys,
                  last->output_count - !!stage.partitions);
    if (stage.partitions)
        fprintf(out, " partitions=%u", stage.partitions);
    fprintf(out, " ansi=%s\n", stage.ansi ? "true" : "false");
    print_scan(out, first, input);
    if (fclose(out) == 0)
        return text;
    free(text);
    return NULL;
}
