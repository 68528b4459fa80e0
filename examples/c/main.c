/* Runs the model in model.py on three images. The Makefile builds it, for this processor or for Arm. */
#include <stdio.h>

#include "classifier.h"

enum { BATCH = 3, PIXELS = 3 * 32 * 32, CLASSES = 4 };

int main(void) {
    static float images[BATCH * PIXELS], scores[BATCH * CLASSES];
    for (int i = 0; i < BATCH * PIXELS; i++) images[i] = (float)(i % 3001) / 300;

    classifier_session session = classifier_open(2);
    int status = classifier_run(&session, BATCH, images, scores);
    classifier_close(&session);
    if (status != CLASSIFIER_OK) {
        fprintf(stderr, "the model failed with status %d\n", status);
        return 1;
    }
    for (int i = 0; i < BATCH * CLASSES; i++) printf("%.5f%c", scores[i], (i + 1) % CLASSES ? ' ' : '\n');
    return 0;
}
