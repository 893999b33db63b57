"""Operations other than attention, at the import paths that libraries use."""
