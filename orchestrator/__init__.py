"""twinrun: paired training runs that show whether a feature changes what a model learns."""
